"""Conversion of values to bytes and back, for typed keys and for the cache.

Shared by both:
    inspection.py      names, fields and other properties of classes
    type_graph.py      the classes within a declared type, and its schema fingerprint
    json_format.py     JSON of a declared type, and the round-trip check before it is stored

Typed keys:
    codecs.py          `Codec`, and the codec for each declared type
    integers.py        conversion of integer-like arguments

The cache:
    safe.py            the default serializer, which chooses JSON or the tagged format per value
    equality.py        the strict comparison that decides whether JSON lost anything
    typed_copy.py      skips that comparison for a value that matches its declared type exactly
    tagged_format.py   MessagePack with class labels, for everything that JSON would change
    adapters.py        how each class is converted; builtin_types.py and library_types.py list them
    class_registry.py  which classes a payload may name
    legacy_format.py   reads the payloads of keyrail 0.2
    signing.py         signed payloads, and pickle

`import keyrail` loads the first two groups, so they must not import the third.
"""
