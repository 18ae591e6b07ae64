"""A Redis-compatible server: one engine without I/O, reached by TCP or in process."""
