"""Redis's serialization format, for DUMP payloads and RDB files.

A serialized value is a type byte and a body. A DUMP payload appends the format's version and a
checksum to it. A file holds a sequence of such values with their keys, between a header and a
checksum. One reader and one writer therefore serve both.

    primitives    lengths, strings, LZF and CRC-64
    containers    listpack, ziplist, intset and zipmap, which pack small collections into a string
    records       a value as plain data, whatever its encoding was
    values        the body of each type, to and from a record; `streams` and `modules` are parts
    payloads      DUMP payloads; `legacy` reads those of keyrail 0.2.0
    files         RDB files, one key at a time
    conversion    records to and from the engine's values

All input is untrusted, because a checksum can be forged. No length or count is used to allocate
memory before it has been compared with the remaining input, and every failure is an `RdbError`.

The writer uses the oldest encoding that can hold a value, and never a compact one. Each server
converts a value to its preferred encoding when it loads it.
"""
