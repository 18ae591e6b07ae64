"""The runtime for blocking callers. Its coroutines block, and never suspend."""
