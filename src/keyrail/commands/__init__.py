"""Typed operations, written once and without I/O: each returns a `Command`.

The public functions of a command family's module become methods of the blocking client, the asyncio
client and batches (see `keyrail.client.registry`). Their names, parameters and docstrings are
therefore public API, and helpers in those modules must be private.
"""
