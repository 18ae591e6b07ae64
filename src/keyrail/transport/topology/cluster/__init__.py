"""The topology of a Redis or Valkey Cluster, which shards keys over several primaries."""
