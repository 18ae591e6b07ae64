"""RESP encoding and parsing, INFO parsing and hash slots. Nothing here performs I/O."""
