"""The applications that `bench_web` serves. Each request makes six cache calls.

The environment variables BENCHMARK_LIBRARY and BENCHMARK_URL select the library and its server.
"""

USER_COUNT = 100
TTL_SECONDS = 3600
VALUE = {"id": 42, "name": "Ann Example", "roles": ["staff", "editor"], "about": "x" * 225}
