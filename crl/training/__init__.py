"""The one training loop, its step and optimiser, and the callbacks around it. It knows no model."""

from crl.training.devices import check_device, isolated
from crl.training.loop import Trainer, constant, hold_then_decay
from crl.training.phase import Figures

__all__ = ["Figures", "Trainer", "check_device", "constant", "hold_then_decay", "isolated"]
