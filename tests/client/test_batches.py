import pytest

import keyrail


@pytest.fixture(params=["batch", "transaction"])
def open_batch(request, db):
    return getattr(db, request.param)


def test_each_command_has_its_own_result(db, open_batch):
    with open_batch() as batch:
        results = [batch.set("a", "text"), batch.incr("a"), batch.incr("n"), batch.get("a")]
    with pytest.raises(keyrail.ServerError, match="not an integer") as exc_info:
        results.pop(1).result()
    assert (exc_info.value.outcome, exc_info.value.command) == ("ran", "INCR")
    assert [pending.result() for pending in results] == [True, 1, "text"]


def test_error_is_raised_at_block_end_if_its_pending_was_discarded(db, open_batch):
    def run_batch_discarding_results():
        with open_batch() as batch:
            batch.set("a", "text")
            batch.incr("a")

    with pytest.raises(keyrail.ServerError):
        run_batch_discarding_results()
    assert db.get("a") == "text"


def test_nothing_is_sent_when_the_body_raises(db, open_batch):
    def run_batch_with_oversized_value():
        with open_batch() as batch:
            pending_results.append(batch.incr("n"))
            batch.set("k", "x" * 2**21)

    pending_results = []
    with pytest.raises(keyrail.PolicyError):
        run_batch_with_oversized_value()
    assert pytest.raises(keyrail.Error, pending_results[0].result).value.outcome == "not_run"
    assert db.get("n") is None


def test_command_outside_the_with_block_raises_argument_error(open_batch):
    with pytest.raises(keyrail.ArgumentError, match="inside the batch's `with` block"):
        open_batch().incr("n")
    with open_batch() as batch:
        pass
    with pytest.raises(keyrail.ArgumentError):
        batch.incr("n")


def test_batch_over_max_batch_commands_raises_policy_error(connect):
    with connect("memory://", policy=keyrail.Policy(max_batch_commands=2)).batch() as batch:
        batch.ping(), batch.ping()
        with pytest.raises(keyrail.PolicyError, match="max_batch_commands"):
            batch.ping()


def test_batch_with_large_requests_and_replies_completes(url):
    with keyrail.connect(url, timeout=30) as db:
        with db.batch() as batch:
            echo_results = [batch.echo(f"{index:01000}") for index in range(20_000)]
        assert [int(pending.result()) for pending in echo_results] == list(range(20_000))


def test_queueing_error_aborts_the_whole_transaction(db):
    with db.transaction() as transaction:
        results = [transaction.incr("n"), transaction.bitop("AND", "no-sources")]
    assert [pytest.raises(keyrail.Error, pending.result).value.outcome for pending in results] == [
        "not_run"
    ] * 2
    assert db.get("n") is None


def test_reentering_an_open_transaction_raises_and_sends_nothing(db):
    with db.transaction() as transaction:
        transaction.incr("n")
        with pytest.raises(keyrail.ArgumentError, match="already open"), transaction:
            pass
        assert db.get("n") is None
    assert db.get("n") == "1"


def test_truth_test_of_unsent_pending_raises_argument_error(db):
    with db.batch() as batch, pytest.raises(keyrail.ArgumentError, match="result"):
        bool(batch.exists("missing"))
