"""JSON serialization, and JSONPath parsing and evaluation. `values.document` is the value type."""
