"""Standalone, Sentinel and Cluster deployments of real servers."""
