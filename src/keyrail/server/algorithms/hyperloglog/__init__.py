"""HyperLogLog with Redis's hash function, estimator and string format.

Values are therefore interchangeable with Redis's. The low 14 bits of an element's hash select one
of 16,384 registers. The element's rank is the 1-based position of the lowest set bit in the
remaining bits, and each register holds the maximum rank of its elements.

`sketch` implements hashing, merging and estimation. `sparse` and `dense` implement the two register
encodings. A HyperLogLog is stored as an ordinary string.
"""
