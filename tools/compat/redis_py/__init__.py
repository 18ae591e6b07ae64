"""Run redis-py's own tests, with the stock client or with `keyrail.redis` installed."""
