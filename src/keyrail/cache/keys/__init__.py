"""Map a call's arguments to the entry that it reads, and to the entries that it invalidates.

Two rules hold. Calls that the function can distinguish never share an entry, so an entry's name is
a digest of the arguments' *exact* encoding: `1`, `1.0` and `True` have three entries. And an
invalidation reaches every entry whose arguments equal its own, so all equal arguments have one
*canonical* encoding. An entry whose exact encoding is not the canonical one is a *variant*. It
records the generation of the key with the canonical name, its *anchor*, and is valid only while
that is unchanged. An invalidation overwrites the canonical name, which invalidates every variant
with one write.

    builder        the names of the keys on the server
    scheme         binds arguments, and computes identities and invalidation targets
    encoding       the exact and the unordered encoding
    canonical      the canonical encoding
    conversions    other types in which the same id may arrive, such as "1" for 1
    annotations    the arguments that a parameter's annotation accepts
    templates      key and tag templates
    tags           the tags of one call
    wrapped        functions under a decorator that may supply arguments
    wrapper_source the arguments that such a decorator inserts, read from its source
    closures       whether a nested function's name identifies it
"""
