"""The frontends through which clients reach an engine: TCP, and in process for `memory://`."""
