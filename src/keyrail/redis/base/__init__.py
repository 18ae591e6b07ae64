"""The logic that the blocking and asyncio classes share, as mixins for redis-py's classes."""
