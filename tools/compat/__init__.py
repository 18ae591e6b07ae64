"""Valkey's own test suite, run against `keyrail serve`."""
