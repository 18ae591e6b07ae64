"""`python -m compat.django_cache [DIRECTORY]`: run Django's cache backend tests on real Redis.

DIRECTORY is Django's unpacked source distribution. Without it, pip downloads the installed version.
"""

import subprocess
import sys
import tarfile
import tempfile
import unittest
from pathlib import Path

import django
from django.conf import settings
from django.test import TestCase, override_settings
from django.test.runner import DiscoverRunner

from harness.servers import create_real_server


def fetch_source(output_directory: Path) -> Path:
    pip = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--dest",
        str(output_directory),
    ]
    subprocess.run([*pip, "--no-binary", "django", f"django=={django.__version__}"], check=True)
    with tarfile.open(next(output_directory.glob("*.tar.gz"))) as archive:
        archive.extractall(output_directory, filter="data")
    return next(path for path in output_directory.iterdir() if path.is_dir())


def run_backend_tests(source: Path, url: str) -> bool:
    sys.path.insert(0, str(source / "tests"))
    database = {"ENGINE": "django.db.backends.sqlite3"}
    settings.configure(
        SECRET_KEY="tests", INSTALLED_APPS=["cache"], DATABASES={"default": database}
    )
    django.setup()
    from cache import tests

    backend = {"BACKEND": "keyrail.django.RedisCache", "LOCATION": url}
    # As for Django's own Redis backend: the server does the culling.
    aliases = tests.caches_setting_for_tests(backend, exclude=tests.redis_excluded_caches)

    @override_settings(CACHES=aliases)
    class BackendTests(tests.BaseCacheTests, TestCase):
        pass

    runner = DiscoverRunner(verbosity=0)
    runner.setup_test_environment()
    databases = runner.setup_databases()
    try:
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(BackendTests)
        result = unittest.TextTestRunner().run(suite)
    finally:
        runner.teardown_databases(databases)
    for test, reason in result.skipped:
        print(f"skipped {test.id().rpartition('.')[2]}: {reason}")
    return result.wasSuccessful()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, create_real_server() as server:
        source = Path(sys.argv[1]) if sys.argv[1:] else fetch_source(Path(directory))
        print(f"Django {django.__version__}")
        sys.exit(not run_backend_tests(source, server.url))


if __name__ == "__main__":
    main()
