"""Install pinned packages that cannot be in the project's environment, once per machine."""

import fcntl
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from harness import programs

BULLMQ = ("bullmq@6.9.0", "ioredis@6.2.0")
ARQ = ("arq==0.28.0", "redis==5.3.1")  # arq needs an older redis-py than the project's
CREDIS = "credis==2.0.2"  # it is compiled from source, and only the benchmarks use it
OLDEST_REDIS_PY = "redis==6.4.0"
REDIS_PY_LIBRARIES = (
    *("channels-redis==4.3.0", "django-redis==7.0.0", "Flask-Caching==2.5.1"),
    *("Flask-Session==0.8.0", "limits==5.8.0", "redis==8.2.1"),
)
BURNER_REDIS = "burner-redis==0.1.7"
DJANGO_BACKENDS_PYTHON = "3.14"
DJANGO_BACKENDS = ("django-vcache==3.2.0", "django-redis==7.0.0", "gunicorn==27.0.1")

_ROOT_DIRECTORY = Path(__file__).parents[2]


def install_bullmq() -> str:
    """Install BullMQ, and return the directory for NODE_PATH. Raises MissingExecutableError."""
    if not (shutil.which("node") and shutil.which("npm")):
        raise programs.MissingExecutableError("Node was not found: put node and npm on PATH")
    directory = programs.CACHE_DIRECTORY / "+".join(BULLMQ)
    options = ["--prefix", str(directory), "--ignore-scripts", "--no-audit", "--no-fund"]
    _install_package_once(directory, ["npm", "install", *options, *BULLMQ])
    return str(directory / "node_modules")


def install_arq() -> str:
    """Install arq, and return the directory for PYTHONPATH. Raises MissingExecutableError."""
    return _install_python_packages(ARQ)


def install_credis() -> str:
    """Install credis, as `install_arq` does. It needs a C compiler."""
    return _install_python_packages([CREDIS])


def install_oldest_redis_py() -> str:
    """Install the oldest redis-py that `keyrail.redis` supports, as `install_arq` does."""
    return _install_python_packages([OLDEST_REDIS_PY])


def install_redis_py_libraries() -> str:
    """Install the libraries that are tested on `keyrail.redis`, as `install_arq` does."""
    return _install_python_packages(REDIS_PY_LIBRARIES)


def install_burner_redis() -> str:
    """Install burner-redis, which only the benchmarks use, as `install_arq` does."""
    return _install_python_packages([BURNER_REDIS])


def install_django_backends() -> str:
    """Install `DJANGO_BACKENDS` and keyrail's dependencies in a separate Python from conda-forge.

    Return the path of its executable. Raises MissingExecutableError.
    """
    name = "+".join([*DJANGO_BACKENDS, f"python-{DJANGO_BACKENDS_PYTHON}"])
    directory = programs.CACHE_DIRECTORY / name
    python = directory / "python" / "bin" / "python"
    if not python.exists():
        hint = "install micromamba, mamba or conda"
        programs.install_package(directory / "python", f"python={DJANGO_BACKENDS_PYTHON}", hint)
    project = tomllib.loads((_ROOT_DIRECTORY / "pyproject.toml").read_text("utf-8"))["project"]
    command = [sys.executable, "-m", "pip", "--python", str(python), "install", "--no-compile"]
    command += ["--constraint", str(_ROOT_DIRECTORY / "requirements.lock")]
    _install_package_once(directory, [*command, *DJANGO_BACKENDS, *project["dependencies"]])
    return str(python)


def _install_python_packages(requirements: Sequence[str]) -> str:
    directory = programs.CACHE_DIRECTORY / "+".join([*requirements, sys.implementation.cache_tag])
    command = [sys.executable, "-m", "pip", "install", "--target", str(directory / "packages")]
    _install_package_once(directory, [*command, "--upgrade", *requirements])
    return str(directory / "packages")


def _install_package_once(directory: Path, command: Sequence[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test workers call this concurrently
        if not (directory / "installed").exists():
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise programs.MissingExecutableError(
                    f"cannot install {directory.name}:\n{result.stderr[-500:]}"
                )
            (directory / "installed").touch()
