"""Server processes, deployments and network fault injection, for the tests and benchmarks."""
