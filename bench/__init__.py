"""Benchmarks. `pytest bench` runs them; docs/benchmarks.md explains the method."""
