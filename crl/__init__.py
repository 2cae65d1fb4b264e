"""Causal representation learning from recorded trajectories."""
