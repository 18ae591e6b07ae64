"""Copy keys and function libraries between servers and RDB files: the logic of `keyrail copy`.

Keys travel in batches, as DUMP payloads with absolute expiry times. A payload is passed on
untouched if the target reads its RDB version, so even a type that keyrail does not know can be
copied between two servers. Otherwise `compatibility` converts it.

One batch is written while the next one is read, and no list of keys is kept in memory.

A copy keeps no state from which to resume. Instead, a key that the target already has is compared
with the source's: an equal one counts as done, and a different one is a conflict. Running a copy
again therefore finishes an interrupted one, and changes nothing after a complete one.
"""
