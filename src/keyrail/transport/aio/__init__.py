"""The runtime for asyncio callers."""
