import pytest

from harness.engines import StoreCheckingDriver


def test_store_check_detects_unreported_modification():
    driver = StoreCheckingDriver(unload=False)
    client = driver.connect()
    client("APPEND k text")
    driver.engine.databases[0].data[b"k"].write(0, b"T")
    with pytest.raises(AssertionError, match="unreported"):
        client("PING")
