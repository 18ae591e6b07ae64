import pytest

import keyrail
from keyrail.client import CorePair, create_core, run_sync


@pytest.mark.parametrize("is_borrowed", [False, True])
def test_close_closes_only_owned_cores_and_reopen_replaces_them(is_borrowed):
    core = create_core("memory://", {}, asynchronous=False)
    pair = CorePair(core, is_borrowed=is_borrowed, owner_name="cache")
    async_core = pair.get(True)
    assert (pair.get(False), pair.get(True)) == (core, async_core)
    assert (async_core.asynchronous, async_core.guard) == (True, core.guard)

    run_sync(pair.close(False))
    assert (core.router.closed, async_core.router.closed) == (not is_borrowed, True)
    assert pair.cores == {}
    with pytest.raises(keyrail.ClosedError, match="the cache is closed"):
        pair.get(False)

    pair.reopen()
    assert (pair.get(False) is core, pair.get(False).router.closed) == (is_borrowed, False)
