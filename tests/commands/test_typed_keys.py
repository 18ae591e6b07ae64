import dataclasses
from datetime import UTC, date, datetime
from decimal import Decimal
from ipaddress import ip_address
from itertools import product
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keyrail
from keyrail import Key
from keyrail.protocol.hash_slots import get_key_slot


@dataclasses.dataclass
class Order:
    id: UUID
    total: Decimal
    lines: tuple[str, ...]
    placed: datetime
    weight: float | None = None


class Point(msgspec.Struct):
    x: int


class Profile(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name")
    age: int = 0


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


ORDER = Order(UUID(int=1), Decimal("1.10"), ("a",), datetime(2020, 1, 2, tzinfo=UTC))


def test_values_round_trip_with_equal_value_and_type(db):
    for value_type, value in [
        (str, "é"),
        (bytes, b"\xff\x00"),
        (int, -(2**70)),
        (float, 0.1),
        (float, float("inf")),
        (bool, False),
        (Order, ORDER),
        (Point, Point(1)),
        (Profile, Profile(Name="Ann")),
        (list[Profile], [Profile(Name="Ann", age=3)]),
        (dict[str, Point], {"a": Point(1)}),
        (keyrail.Codec(date.isoformat, lambda raw: date.fromisoformat(raw.decode())), date.min),
    ]:
        string, items = Key("string:{id}", value_type)(id=1), Key("list", value_type)()
        db.set(string, value)
        db.rpush(items, value)
        for copy in db.get(string), db.mget([string])[0], db.blpop(items, 1)[1]:
            assert (copy, type(copy)) == (value, type(value))


@pytest.mark.parametrize(
    ("value_type", "value"),
    [
        (str, 1),
        (int, True),
        (int, 1.5),
        (Point, {"x": 1}),
        (Point, Point("one")),
        (Order, dataclasses.replace(ORDER, weight=float("nan"))),
        (Login, Login(password="secret")),
        (dict[str, object], {"a": (1, 2)}),
    ],
)
def test_value_that_does_not_round_trip_raises_argument_error(value_type, value):
    with pytest.raises(keyrail.ArgumentError):
        keyrail.connect("memory://").set(Key("k", value_type)(), value)


def test_non_json_serializable_class_raises_config_error():
    with pytest.raises(keyrail.ConfigError, match="not JSON-serializable"):
        Key("k", type("Plain", (), {}))


def test_key_family_ttl_applies_to_every_write_type(db):
    key = Key("k:{id}", int, ttl=100)
    db.set(key(id=1), 1)
    db.incr(key(id=2))
    db.hset(key(id=3), "f", 1)
    db.mset({key(id=4): 1})
    db.set(key(id=5), 1, keepttl=True)
    with db.transaction() as transaction:
        length = transaction.rpush(key(id=6), 1)
    assert length.result() == 1
    assert all(50 < db.ttl(key(id=index)) <= 100 for index in range(1, 7))
    db.expire(key(id=2), 20)
    db.incr(key(id=2))
    db.set(key(id=1), 1, ttl=20)
    assert all(0 < db.ttl(key(id=index)) <= 20 for index in (1, 2))


def test_a_tag_is_rendered_in_braces():
    assert Key("cart:{user}:{n}", tag="user")(user="ann", n=2).name == "cart:{ann}:2"


@pytest.mark.parametrize("template", ["{a}{b}", "{}", "{a.b}", "{a:>3}", "{{a}}", "{a", "{a}:{a}"])
def test_ambiguous_template_raises_config_error(template):
    with pytest.raises(keyrail.ConfigError):
        Key(template)


@pytest.mark.parametrize(
    "fields",
    [{}, {"id": 1, "x": 2}, *({"id": field_value} for field_value in ("", None, True, 1.0))],
)
def test_missing_empty_or_mistyped_field_raises_argument_error(fields):
    with pytest.raises(keyrail.ArgumentError):
        Key("user:{id}")(**fields)


@pytest.mark.parametrize(
    ("key", "expected_name"),
    [
        (Key("rl:{ip}")(ip="2001:db8::1"), "rl:}2001%3Adb8%3A%3A1"),
        (Key("rl:{ip}")(ip=ip_address("2001:db8::1")), "rl:}2001%3Adb8%3A%3A1"),
        (Key("rl:{ip}")(ip=ip_address("192.0.2.1")), "rl:192.0.2.1"),
        (Key("log:{id}")(id="order:42"), "log:}order%3A42"),
        (Key("log:{id}")(id="order%3A42"), "log:order%3A42"),
        (Key("log:{id}")(id="{50%}"), "log:}%7B50%25%7D"),
        (Key("cart:{id}:n", tag="id")(id="order:42"), "cart:{{order%3A42}:n"),
        (Key("{day}-{user}")(day=date(2020, 1, 2), user="a-b"), "}2020%2D01%2D02-a-b"),
    ],
)
def test_field_is_escaped_only_if_it_could_collide(key, expected_name):
    assert key.name == expected_name


FIELDS = ["".join(parts) for parts in product(["", *":{}-%a", "%3A", "%7D"], repeat=2)][1:]


@pytest.mark.parametrize("tag", [None, "a", "b"])
def test_escaped_fields_cause_no_collision_within_or_between_families(tag):
    fields = set(FIELDS)
    pairs = list(product(fields, repeat=2))
    names = [
        Key("k:{a}-{b}", tag=tag and "a")(a=first_field, b=second_field).name
        for first_field, second_field in pairs
    ]
    assert len(set(names)) == len(pairs)
    family = Key("k:{a}:{b}", tag=tag)
    names = [family(a=first_field, b=second_field).name for first_field, second_field in pairs]
    names += [Key("k:{a}")(a=first_field).name for first_field in fields]
    assert len(set(names)) == len(names)


@given(st.sampled_from(FIELDS), st.sampled_from(FIELDS))
def test_only_the_tag_field_determines_the_slot(tag, other_field):
    expected_slot = get_key_slot(Key("{tag}", tag="tag")(tag=tag).name)
    for template in ("{other}:{tag}", "{tag}-{other}"):
        assert (
            get_key_slot(Key(template, tag="tag")(tag=tag, other=other_field).name) == expected_slot
        )
    assert "{" not in Key("k:{other}")(other=other_field).name


def test_an_escaped_key_belongs_to_its_family_in_a_script(db):
    family = Key("rl:{ip}", int)
    increment = keyrail.Script("return redis.call('INCR', KEYS[1])", int, keys=[family])
    assert db.evalsha(increment, [family(ip="::1")]) == db.get(family(ip="::1")) == 1


def test_result_can_be_indexed_by_typed_key_or_name(db):
    jobs, queue = Key("jobs:{id}", Point)(id=1), keyrail.typed("queue", int)
    entry_id = db.xadd(jobs, {"job": Point(1)})
    db.xgroup_create(jobs, "workers", 0)
    for result in db.xread({jobs: "0"}), db.xreadgroup("workers", "ann", {jobs: ">"}):
        assert result[jobs] == result.get(jobs) == result["jobs:1"]
        assert result == {"jobs:1": [(entry_id, {"job": Point(1)})]}
    db.rpush(queue, 1)
    assert db.blpop([jobs.name + "x", queue], 1) == (queue, 1)
    assert db.admin.pubsub_numsub(queue)[queue] == 0
    assert queue != keyrail.typed("queue", bytes)


@given(st.text("a-", min_size=1, max_size=3), st.text("a-", min_size=3, max_size=9))
def test_different_field_values_never_render_the_same_name(separator, text):
    family, rendering_count = Key(f"{{a}}{separator}{{b}}"), 0
    for split_index in range(len(text)):
        try:
            rendering_count += (
                family(a=text[:split_index], b=text[split_index + len(separator) :]).name == text
            )
        except keyrail.ArgumentError:
            pass
    assert rendering_count <= 1


def test_key_family_ttl_is_not_applied_to_source_keys(db):
    group = Key("group:{id}", ttl=100)
    source, union, copy = group(id=1), group(id=2), group(id=3)
    db.sadd(source, "a")
    db.persist(source)
    db.sunionstore(union, [source])
    db.copy(source, copy)
    assert [db.ttl(key) > 0 for key in (source, union, copy)] == [False, True, True]


@dataclasses.dataclass
class Team:
    lead: Profile
    teams: list["Team"]


def test_dataclass_containing_pydantic_model_round_trips(db):
    team = Team(Profile(Name="Ann"), [Team(Profile(Name="Bob"), [])])
    db.set(keyrail.typed("team", Team), team)
    assert db.get(keyrail.typed("team", Team)) == team


def test_decoder_exception_becomes_decode_error_without_the_value(db):
    def fail_decoding(raw_value):
        raise AssertionError(raw_value)

    db.set("odd", "hunter2")
    with pytest.raises(keyrail.DecodeError, match="AssertionError") as caught:
        db.get(keyrail.typed("odd", keyrail.Codec(str, fail_decoding)))
    assert (caught.value.outcome, caught.value.__context__) == ("ran", None)
    assert "hunter2" not in str(caught.value)
