"""The server side of RESP: request parsing, argument parsing and reply encoding."""
