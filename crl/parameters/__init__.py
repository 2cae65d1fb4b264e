"""Find the hidden constants that differ between trajectories."""
