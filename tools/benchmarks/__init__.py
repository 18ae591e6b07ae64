"""Benchmarks: the suites, and the code that measures and records them."""
