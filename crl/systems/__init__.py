"""Simulated dynamical systems whose parameters, latents and causal graphs are known."""

from crl.systems.cart_pole import CartPole
from crl.systems.catalog import SYSTEMS, simulate
from crl.systems.contacts import ContactProcess
from crl.systems.latent import BalancedWindowProcess, SparseProcess, WindowProcess
from crl.systems.regimes import PATHS, Process, Sample, mixing_path
from crl.systems.simulation import Simulation

__all__ = [
    "PATHS",
    "SYSTEMS",
    "BalancedWindowProcess",
    "CartPole",
    "ContactProcess",
    "Process",
    "Sample",
    "Simulation",
    "SparseProcess",
    "WindowProcess",
    "mixing_path",
    "simulate",
]
