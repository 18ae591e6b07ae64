"""The test matrix: which server build runs in which topology, under `make lanes` and in CI."""

from typing import Any, NamedTuple

import pytest

from harness import programs
from harness.deployments.base import StandaloneDeployment
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SentinelDeployment

_RECENT_BUILDS = ("redis-7.4", "redis-8.8", "valkey-9.1")
BUILDS = {
    "standalone": ("redis-6.2", "redis-7.0", "redis-7.2", "valkey-9.0", *_RECENT_BUILDS),
    "sentinel": _RECENT_BUILDS,
    "cluster": _RECENT_BUILDS,
}
_DEPLOYMENT_CLASSES = {
    "standalone": StandaloneDeployment,
    "sentinel": SentinelDeployment,
    "cluster": ClusterDeployment,
}


class MatrixEntry(NamedTuple):
    topology: str
    build: str

    def deploy(self, *options: str, **settings: Any) -> Any:
        return _DEPLOYMENT_CLASSES[self.topology](*options, build=self.build, **settings)


def list_builds() -> list[Any]:
    """Return a test parameter for each build. CI runs only the reference build."""
    return [
        pytest.param(build, marks=() if build == programs.REFERENCE_BUILD else pytest.mark.lanes)
        for build in BUILDS["standalone"]
    ]


def list_feature_entries() -> list[Any]:
    """Return the matrix entries, plus Redis 6.2 under Sentinel and Cluster (not certified)."""
    oldest_entries = [MatrixEntry(topology, "redis-6.2") for topology in ("sentinel", "cluster")]
    lane_entries = [
        pytest.param(entry, id="-".join(entry), marks=pytest.mark.lanes) for entry in oldest_entries
    ]
    return [*list_matrix_entries(), *lane_entries]


def list_matrix_entries(*topologies: str) -> list[Any]:
    """Return a test parameter for each build in `topologies`. CI runs only the reference build."""
    return [
        pytest.param(
            MatrixEntry(topology, build),
            id=f"{topology}-{build}",
            marks=() if build == programs.REFERENCE_BUILD else pytest.mark.lanes,
        )
        for topology in topologies or BUILDS
        for build in BUILDS[topology]
    ]
