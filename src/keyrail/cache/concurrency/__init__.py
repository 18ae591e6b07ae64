"""Coordination of threads and tasks within a process: single-flight and the bulkhead."""
