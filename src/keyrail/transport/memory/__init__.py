"""Routing for `memory://` clients."""
