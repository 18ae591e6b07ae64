"""Keep the data of the memory store in an RDB file: `keyrail serve --snapshot FILE`."""
