"""ACL users on PostgreSQL: a failover never restores a revoked credential."""

import signal

import pytest

from harness.calling import wait_until
from harness.differential import TaggedReply
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, get_info, send_command

OK = TaggedReply("+", b"OK")


@pytest.fixture
def acl_file(tmp_path):
    path = tmp_path / "users.acl"
    path.write_text("user ann on >old ~a +get\n")
    return path


@pytest.fixture
def gateways(start_gateway, acl_file):
    """An owner and a standby, which have both read `acl_file`."""
    owner = start_gateway("--acl-file", str(acl_file))
    connect_when_ready(owner)
    standby = start_gateway("--acl-file", str(acl_file))
    wait_until(lambda: get_info(standby).get("keyrail_role") == "standby", TIMEOUT_SECONDS)
    return owner, standby


def test_users_change_only_through_the_file_which_a_new_owner_reads_again(gateways, acl_file):
    owner, standby = gateways
    client = connect_when_ready(owner)
    for request in ("SETUSER ann resetpass", "DELUSER ann", "LOAD", "SAVE"):
        assert b"a failover would undo it" in client(f"ACL {request}").value
    assert client("AUTH ann old") == OK
    assert client("PING").value.startswith(b"NOPERM")  # PING can bypass the group
    assert (client("GET a"), client("GET b").value[:6]) == (None, b"NOPERM")

    acl_file.write_text("user ann on >new ~a +get\n")
    owner.process.send_signal(signal.SIGTERM)
    connect_when_ready(standby)
    assert send_command(standby, "AUTH ann old").value.startswith(b"WRONGPASS")
    assert send_command(standby, "AUTH ann new") == OK


def test_gateway_exits_instead_of_serving_the_users_of_an_outdated_file(gateways, acl_file):
    owner, standby = gateways
    acl_file.write_text("user ann on >new +gett\n")
    owner.process.send_signal(signal.SIGTERM)
    assert standby.process.wait(TIMEOUT_SECONDS) == 1
    assert "line 1, rule 3 '+gett'" in standby.log_file.read_text()


def stop_gateway(gateway):
    gateway.process.send_signal(signal.SIGTERM)
    assert gateway.process.wait(TIMEOUT_SECONDS) == 0


def wait_for_log_message(gateway, text):
    wait_until(lambda: text in gateway.log_file.read_text(), TIMEOUT_SECONDS)


def test_standby_with_a_replaced_file_does_not_take_over_until_it_has_a_new_revision(
    start_gateway, acl_file, tmp_path, run_sql
):
    old_users, new_file = acl_file.read_text(), tmp_path / "new.acl"
    first_gateway = start_gateway("--acl-file", str(acl_file))
    connect_when_ready(first_gateway)
    new_file.write_text("user bob on >new ~a +get\n")
    second_gateway = start_gateway("--acl-file", str(new_file))
    stop_gateway(first_gateway)
    connect_when_ready(second_gateway)
    assert send_command(second_gateway, "AUTH ann old").value.startswith(b"WRONGPASS")
    stop_gateway(second_gateway)

    # The lease is free, so a gateway that may take it does so before it answers any client.
    gateway = start_gateway("--acl-file", str(acl_file))
    wait_for_log_message(gateway, f"a newer ACL file has replaced {acl_file}")
    wait_until(lambda: get_info(gateway).get("keyrail_role") == "standby", TIMEOUT_SECONDS)
    assert run_sql("select epoch from redis.lease") == [(None,)]

    revised_file = tmp_path / "revised.acl"
    revised_file.write_text(f"# revision 2\n{old_users}")
    revised_file.replace(acl_file)
    connect_when_ready(gateway)
    assert send_command(gateway, "AUTH ann old") == OK
    assert gateway.log_file.read_text().count("cannot become the owner") == 1


def test_gateway_without_a_file_does_not_take_over_from_one_that_had_a_file(
    start_gateway, acl_file
):
    acl_file.write_text("user default on nopass +ping +info\n")
    owner = start_gateway("--acl-file", str(acl_file))
    connect_when_ready(owner)
    stop_gateway(owner)
    gateway = start_gateway()
    wait_for_log_message(gateway, "without --acl-file, because an earlier owner had one")
    wait_until(lambda: get_info(gateway).get("keyrail_role") == "standby", TIMEOUT_SECONDS)


def test_gateway_exits_if_its_file_becomes_outdated_during_the_takeover(
    start_gateway, gateways, acl_file, tmp_path
):
    owner, standby = gateways
    old_users = acl_file.read_text()
    acl_file.write_text("user bob on >new ~a +get\n")
    stop_gateway(owner)
    connect_when_ready(standby)
    prelude = """
from keyrail.server.postgres.election import OwnerElection
OwnerElection._check_acl_file = lambda *_: True
"""
    (old_file := tmp_path / "old.acl").write_text(old_users)
    gateway = start_gateway("--acl-file", str(old_file), prelude=prelude)
    stop_gateway(standby)
    assert gateway.process.wait(TIMEOUT_SECONDS) == 1
    assert "a newer ACL file has replaced" in gateway.log_file.read_text()
    assert "is ready" not in gateway.log_file.read_text()
