"""Lists and streams that read their items from a store one page at a time."""
