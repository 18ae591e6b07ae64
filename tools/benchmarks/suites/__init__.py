"""The benchmark suites. Each `bench_NAME` module has `run_suite()`, which prints its tables."""
