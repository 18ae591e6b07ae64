"""A primary and its replicas, monitored by Sentinel."""
