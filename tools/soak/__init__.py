"""`make soak`: fault injection, limits, growth, expiry and memory. See docs/internals/soak.md."""
