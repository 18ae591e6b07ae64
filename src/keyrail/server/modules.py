"""The Redis modules whose commands are built in, under the names that clients check for."""

from keyrail.server.protocol.replies import Reply

MODULE_OF_FAMILY = {"json": b"ReJSON", "bloom": b"bf"}
MODULE_VERSIONS = {b"ReJSON": 20803, b"bf": 20802}
"""The versions whose behaviour the engine implements."""

MODULES: Reply = [
    {b"name": name, b"ver": version, b"path": b"", b"args": []}
    for name, version in MODULE_VERSIONS.items()
]
"""The module list in the replies to MODULE LIST and HELLO."""
