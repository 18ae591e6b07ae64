"""ACL rules are parsed, formatted and evaluated as Redis does."""

import random
import shlex

import pytest

from harness.differential import TaggedReply, normalize_to_types
from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.permissions import get_specs_by_category
from keyrail.server.factory import load_handlers

RULES_TEXT = """
    on off nopass resetpass reset >a >b allkeys resetkeys ~* ~a* ~b? %R~a* %W~a* %RW~c %w~b* %R~*
    allchannels resetchannels &* &news.* &a +@all -@all allcommands nocommands +@read -@write
    +@HASH -@dangerous +@pubsub +get -GET +set -set +client -client +client|id -client|kill
    +select|0 +select -select +copy clearselectors skip-sanitize-payload
    '(+get ~b*)' '(+@write %W~a* &a)' () (on) ( )
    +nosuch -@nosuch +config|nosuch +config|get|x %X~a nonsense
"""
REQUESTS_TEXT = """GET a1, GET b1, SET a1 v, SET a1 v GET, SET c v, MGET a1 b1 c, COPY a1 b1,
    HGET a f, HLEN b1, CLIENT ID, CLIENT KILL x, SELECT 0, SELECT 1, PUBLISH a m, FLUSHALL, AUTH x,
    SUBSCRIBE a news.1 b, PSUBSCRIBE news.*, PSUBSCRIBE news.1*, UNSUBSCRIBE b, SORT a1 STORE b1,
    BITFIELD a1 GET u1 0, BITFIELD a1 SET u1 0 1, EVAL s 2 a1 c, EVAL_RO s 1 a1"""


def test_random_rules_are_formatted_and_evaluated_as_in_redis(admin):
    generator, rules, requests = random.Random(1), shlex.split(RULES_TEXT), REQUESTS_TEXT.split(",")
    for _ in range(120):
        admin("ACL", "SETUSER", "ann", *generator.choices(rules, k=generator.randint(1, 3)))
        admin("ACL GETUSER ann")
        admin("ACL LIST")
        for request in generator.sample(requests, 6):
            admin(f"ACL DRYRUN ann {request}")


def test_subcommands_and_their_errors_match_redis(admin):
    admin.run_commands("""
        ACL SETUSER 'a b'
        ACL SETUSER ann on (+get ~a
        ACL SETUSER ann on (+get ~a) ( +set ~b )
        ACL USERS
        ACL GETUSER nobody
        ACL DELUSER default
        ACL DELUSER ann nobody
        ACL DRYRUN nobody GET a
        ACL DRYRUN default NOSUCH
        ACL DRYRUN default GET
        ACL CAT nosuch
        ACL CAT a b
        ~ACL CAT transaction
        ACL GENPASS 0
        ACL GENPASS x
        ACL LOG x
    """)
    for bits in ("", "1", "9", "4096"):
        admin(f"ACL GENPASS {bits}", normalize=len)
    admin("ACL LOAD", normalize=lambda reply: reply.value[:56])
    assert set(admin.redis_client("ACL CAT")) <= set(admin.keyrail_client("ACL CAT"))


@pytest.mark.parametrize("protocol", [2])
@pytest.mark.parametrize("key_rules", ["%R~*", "%W~*", "~1 %R~2", "~1 %W~2", "%R~1 ~2", "%W~1 ~2"])
def test_key_flags_and_access_of_every_command_match_redis(admin, key_rules):
    admin(f"ACL SETUSER ann +@all {key_rules}")
    names = [name for name in load_handlers() if COMMAND_SPECS[name].keys]
    checked_count = 0
    for name in names:
        spec = COMMAND_SPECS[name]
        if admin.redis_client("COMMAND", "INFO", name.replace(" ", "|")) == [None]:
            continue  # a module's command, or a newer one
        arguments = [*name.split(), *["2"] * (abs(spec.arity) - len(spec.name_parts))]
        if "#" in spec.keys.text:
            arguments[int(spec.keys.text.partition("#")[2])] = "1"
            arguments += ["2"] * (spec.family == "scripting")
        elif spec.keys.text == "streams":
            arguments[1:] = [*["GROUP", "g", "c"] * spec.is_write, "STREAMS", "2", "0"]
        elif spec.arity < 0 and ":" in spec.keys.text:
            arguments += ["2", "2"]
        arguments[spec.keys.find_indexes(arguments)[0]] = "1"
        admin("ACL", "DRYRUN", "ann", *arguments)
        admin("COMMAND", "GETKEYSANDFLAGS", *arguments)
        checked_count += 1
    assert checked_count > 180


def test_log_entries_match_redis(admin, connect_as_user):
    client = connect_as_user("~a &a +set +publish +eval +multi +exec")
    client.run_commands("GET a\n GET a\n SET b 1\n PUBLISH b m\n MULTI\n INCR a\n EXEC\n AUTH x y")
    client("EVAL", "return redis.pcall('del', 'a')", 0)
    admin("ACL LOG", normalize=normalize_to_types)
    admin(  # the count, reason, context, object and user name
        "ACL LOG", normalize=lambda log: [getattr(entry, "value", entry)[:10] for entry in log]
    )
    admin("ACL LOG 2", normalize=len)


def test_log_is_bounded_and_groups_only_recent_denials(driver, engine_client):
    engine_client("CONFIG SET acllog-max-len 3")
    for _ in range(5):
        engine_client("AUTH", "x" * 5000, "wrong")
        driver.advance_clock(61)
    entries = engine_client("ACL LOG")
    assert [(entry[1], len(entry[9])) for entry in entries] == [(1, 1024)] * 3
    assert b"acl_access_denied_auth:5\r\n" in engine_client("INFO stats")


def test_invalid_rule_changes_nothing(engine_client):
    engine_client("ACL SETUSER ann on >secret +get ~a")
    lines = engine_client("ACL LIST")
    assert engine_client("ACL SETUSER ann nopass +@all ~* +nosuch").marker == "-"
    assert engine_client("ACL SETUSER bob on +nosuch").marker == "-"
    assert engine_client("ACL LIST") == lines


def test_passwords_stay_out_of_errors_and_logs(engine_client):
    engine_client("CONFIG SET slowlog-log-slower-than 0")
    replies = [
        engine_client("ACL SETUSER ann on >hunter2"),
        engine_client("ACL SETUSER ann <hunter2x"),
        engine_client("ACL SETUSER ann #hunter2"),
        engine_client("AUTH ann hunter2y"),
        *map(engine_client, ("ACL LIST", "ACL GETUSER ann", "ACL LOG", "SLOWLOG GET")),
    ]
    assert [reply.marker for reply in replies[:4]] == ["+", "-", "-", "-"]
    assert "hunter2" not in repr(replies)


def test_module_commands_have_categories(engine_client):
    assert {"json", "bloom"} <= get_specs_by_category().keys()
    engine_client("ACL SETUSER ann +@json -@write ~*")
    assert engine_client("ACL DRYRUN ann JSON.GET a") == TaggedReply("+", b"OK")
    for request in ("JSON.SET a $ 1", "BF.EXISTS a b"):
        assert b"no permissions to run" in engine_client(f"ACL DRYRUN ann {request}")
