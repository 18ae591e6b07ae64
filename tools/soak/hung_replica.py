"""`python -m soak.hung_replica`: measure the write outage when one of two replicas hangs."""

import contextlib
import time

import keyrail
from harness.deployments.base import suspend_servers
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SERVICE, SentinelDeployment

TRIAL_COUNT = 5


def measure_outage(deployment: SentinelDeployment | ClusterDeployment) -> float:
    """Return the seconds from a replica's hang until a default client confirms a write."""
    replica = deployment.get_replicas("k")[0]
    with keyrail.connect(deployment.url) as db:
        db.incr("k")
        with suspend_servers(replica):
            start = time.monotonic()
            while True:
                with contextlib.suppress(keyrail.Error):
                    db.incr("k")
                    return time.monotonic() - start


def print_outages(name: str, deployment: SentinelDeployment | ClusterDeployment) -> None:
    outages = []
    for _ in range(TRIAL_COUNT):
        outages.append(measure_outage(deployment))
        time.sleep(1.3)  # lets the replica catch up, and shifts the phase of the next hang
        deployment.wait_until_stable()
    print(f"{name}: writes resumed after {min(outages):.1f} to {max(outages):.1f} s")


def main() -> None:
    with SentinelDeployment(replicas=2, short_timers=False) as sentinels:
        for sentinel in sentinels.sentinels:
            sentinels.send_command(
                sentinel, "SENTINEL", "SET", SERVICE, "down-after-milliseconds", 30_000
            )
        print_outages("Sentinel", sentinels)
    with ClusterDeployment(replicas=2, node_timeout=15) as cluster:
        print_outages("Cluster", cluster)


if __name__ == "__main__":
    main()
