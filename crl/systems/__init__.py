"""Simulated dynamical systems whose parameters and causal graphs are known."""

from crl.systems.catalog import SYSTEMS, simulate
from crl.systems.simulation import Simulation

__all__ = ["SYSTEMS", "Simulation", "simulate"]
