"""Command handlers, in one module per command family. Every module here is imported at startup."""
