"""The value types that a key can hold. `base` defines the interface; each type has a module."""
