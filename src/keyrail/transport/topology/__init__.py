"""Route calls to the nodes of a standalone server, a Sentinel service or a Cluster."""
