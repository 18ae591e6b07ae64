"""A cache-aside layer that protects the data source during stampedes, outages and races.

Two rules ensure that a slow load never undoes an invalidation:

- A loaded value is stored only by a compare-and-swap against the lease that was written before the
  load started, and every invalidation of the key overwrites that lease.
- An entry is valid only while the server still holds the region and tag tokens that were read
  before its load started. Invalidating a region or a tag replaces its token.

The modules, from the public interface down to the server:

    cache, region, decorator      the public interface
    key_value                     the internal API under the Django backend
    cached_function, methods      the state of a cached function, and binding it to an instance
    registry, config, core        a cache's regions, its arguments and its shared state
    operations, invalidation      reads, writes and invalidations
    loading/                      miss handling: leases, tokens and the loader call
    signatures                    invalidation across two versions of a function
    region_state, serializers     validating, decoding and encoding the entries of a region
    storage/                      the commands, their timeout and outage handling
    local/                        the in-process tier
    concurrency/                  single-flight, the bulkhead and cross-thread events
    keys/                         from the arguments of a call to key names
    lookup, envelope              the state of one key's lookup, and the stored format
    policy, outcomes              a region's options, and the result types
"""

from keyrail.cache.cache import Cache
from keyrail.cache.outcomes import FetchResult, Reason, Stats, Status, WriteResult, WriteStatus
from keyrail.cache.policy import CachePolicy
from keyrail.cache.region import Region

__all__ = [
    "Cache",
    "CachePolicy",
    "FetchResult",
    "Reason",
    "Region",
    "Stats",
    "Status",
    "WriteResult",
    "WriteStatus",
]
