import pytest

import keyrail


def test_entering_a_closed_client_reopens_it_and_its_views(connect, url):
    client = connect(url)
    view = client.with_timeout(20)
    for expected_count in (1, 2):
        with client, client.subscribe("news") as subscription:
            assert view.incr("n") == expected_count
            client.publish("news", "hello")
            assert subscription.get(10) == keyrail.Message("news", "hello")
        with pytest.raises(keyrail.ClosedError):
            view.get("n")
