"""Coordination primitives that are built from several commands."""
