"""Algorithms and data structures that do not depend on the engine."""
