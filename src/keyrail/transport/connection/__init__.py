"""Connections to one server: connecting, the handshake, pooling and capability probing."""
