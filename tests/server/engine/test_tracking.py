import pytest


@pytest.fixture
def tracking_client(connect_differential):
    client = connect_differential()
    client("HELLO 3", normalize=lambda reply: reply.marker)
    return client


@pytest.mark.parametrize(
    "options", ["", "NOLOOP", "OPTIN", "OPTOUT", "BCAST", "BCAST PREFIX a PREFIX b NOLOOP"]
)
def test_invalidation_messages_match_redis(differential, tracking_client, options):
    tracking_client.run_commands(f"CLIENT TRACKING on {options}\n CLIENT TRACKINGINFO")
    tracking_client.run_commands("CLIENT CACHING yes\n GET a\n CLIENT CACHING no\n GET b\n GET c")
    tracking_client("EVAL", "return redis.call('GET', 'd')", 0)
    message_count = 0
    for write in ("SET a 1", "SET a 2", "SET b 1", "SET c 1", "SET d 1", "FLUSHALL"):
        differential(write)
        message_count += tracking_client.drain_messages()
    assert message_count >= 2
    tracking_client.run_commands("GET a\n SET a 3")
    tracking_client.drain_messages()
    tracking_client.run_commands("GET a\n CLIENT TRACKING off\n CLIENT GETREDIR")
    differential("SET a 4")
    assert tracking_client.drain_messages() == 0


def test_redirect_sends_invalidation_to_target_client(differential, connect_differential):
    listener = connect_differential()
    for client_attribute in ("keyrail_client", "redis_client"):
        getattr(differential, client_attribute)(
            "CLIENT", "TRACKING", "on", "REDIRECT", getattr(listener, client_attribute)("CLIENT ID")
        )
    listener("SUBSCRIBE __redis__:invalidate")
    differential.run_commands("GET k\n SET k v")
    assert listener.drain_messages() == 1


def test_conflicting_tracking_options_return_same_errors_as_redis(tracking_client):
    tracking_client("CLIENT CACHING yes")
    for options in ("PREFIX a", "BCAST OPTIN", "OPTIN OPTOUT", "REDIRECT 999999", "X"):
        tracking_client(f"CLIENT TRACKING on {options}")
    tracking_client.run_commands("""
        CLIENT TRACKING on BCAST PREFIX ab PREFIX a
        CLIENT TRACKING on BCAST PREFIX ab
        CLIENT TRACKING on BCAST PREFIX a
        CLIENT TRACKING on BCAST PREFIX c
        CLIENT TRACKING on
        CLIENT TRACKINGINFO
    """)


def test_key_expiry_and_table_limit_send_invalidations(driver, engine_client):
    for command in ("HELLO 3", "CLIENT TRACKING on NOLOOP", "SET k v EX 5", "GET k"):
        engine_client(command)
    driver.advance_clock(6)
    assert engine_client.read().value == [b"invalidate", [b"k"]]
    engine_client("CONFIG SET tracking-table-max-keys 2")
    engine_client("MGET a b c")
    assert engine_client.read().value == [b"invalidate", [b"a"]]
    assert list(driver.engine.invalidation_tracker.client_ids_by_key) == [b"b", b"c"]
