"""Simulated data for the demos, tests and benchmarks."""
