"""Miss handling: leases, tokens and the loader call."""
