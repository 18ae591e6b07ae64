"""Cursor-based iteration over the keyspace and over collections."""
