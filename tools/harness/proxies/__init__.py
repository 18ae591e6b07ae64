"""Proxies in front of a server: Envoy, a fake Envoy, and a fault-injecting proxy."""
