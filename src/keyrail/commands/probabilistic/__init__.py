"""Probabilistic data structures. Items are encoded with the key's codec."""
