import dataclasses
import datetime
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import keyrail
from keyrail.commands.json import documents
from keyrail.extensions import JsonPath


@dataclasses.dataclass
class User:
    name: str
    born: datetime.date
    tags: tuple[str, ...] = ()


ANN = User("Ann", datetime.date(1990, 1, 2), ("a",))
USER = keyrail.Key("user:{id}", User, ttl=100)
SYNTAX = ["*", "..", "a", "b", ".", "[", "]", "'", '"', ",", "\\", "?(@)", "$", ":", "0", "\n", "é"]


def test_document_operations_return_expected_results(get_group):
    json = get_group("json")
    document = {"n": 1, "o": {"x": [1.5, None, "é"]}, "l": [{"v": 1}, {"v": 2}]}
    assert json.set("d", "$", document) is True
    assert json.set("d", "$", 0, nx=True) is False
    assert json.set("d", "$.new", 0, xx=True) is False
    assert json.set("d", "$.no.parent", 0) is False
    assert json.get("d") == json.get("d", JsonPath()) == document
    assert json.get("d", "$.o.x") == [1.5, None, "é"]
    assert json.get("d", "$.o['x'][-1]") == json.get("d", JsonPath("o") / "x" / 2) == "é"
    assert [json.get("d", "$.none"), json.get("none"), json.get("none", "$.n")] == [None] * 3
    assert json.get_all("d", JsonPath("l").each() / "v") == [1, 2]
    assert [json.get_all("d", "$.o.x[1]"), json.get_all("none", "$")] == [[None], []]
    assert json.mset({"e": [1], "f": {"n": 2}}) is True
    assert json.mget(["e", "none", "f"]) == [[1], None, {"n": 2}]
    assert json.mget(["d", "e", "none", "f"], "$.n") == [1, None, None, 2]
    assert (json.mget([]), json.mset({})) == ([], True)
    assert json.merge("f", "$", {"n": None, "m": 3}) is True
    assert json.get("f") == {"m": 3}
    json_types = [
        json.type("d", "$.n"),
        json.type("d"),
        json.type("d", "$.none"),
        json.type("none"),
    ]
    assert json_types == ["integer", "object", None, None]
    assert json.clear("d", JsonPath("l").each()) == 2
    assert [json.delete("d", "$.o"), json.get("d")] == [1, {"n": 1, "l": [{}, {}]}]
    assert [json.delete("d"), json.delete("d")] == [1, 0]


def test_element_operations_return_expected_results(get_group):
    json = get_group("json")
    json.set("d", "$", {"n": 1, "s": "é", "b": True, "l": [1]})
    assert [json.numincrby("d", "$.n", 2), json.nummultby("d", "$.n", 0.5)] == [3, 1.5]
    assert json.toggle("d", "$.b") is False
    assert [json.strappend("d", "$.s", '"'), json.strlen("d", "$.s")] == [3, 3]
    assert [json.arrappend("d", "$.l", [2], "x"), json.arrinsert("d", "$.l", 0, None)] == [3, 4]
    assert [json.arrappend("d", "$.l"), json.arrinsert("d", "$.l", 0)] == [4, 4]
    assert [json.arrindex("d", "$.l", "x"), json.arrindex("d", "$.l", 1, 2)] == [3, -1]
    assert [json.arrpop("d", "$.l"), json.arrpop("d", "$.l", 2)] == ["x", [2]]
    assert [json.arrtrim("d", "$.l", 1, -1), json.arrlen("d", "$.l")] == [1, 1]
    assert [json.objkeys("d"), json.objlen("d")] == [["n", "s", "b", "l"], 4]
    assert json.get("d") == {"n": 1.5, "s": 'é"', "b": False, "l": [1]}
    for path in ("$.none", "$.s"):
        reads = [json.toggle, json.arrlen, json.arrpop, json.objkeys, json.objlen]
        assert [read("d", path) for read in reads] == [None] * 5
        assert [json.numincrby("d", path, 1), json.arrappend("d", path, 1)] == [None] * 2


def test_typed_documents_round_trip(get_group, db):
    json = get_group("json")
    json.set(USER(id=1), "$", ANN)
    assert json.get(USER(id=1)) == ANN
    assert 0 < db.ttl(USER(id=1)) <= 100
    json.set(USER(id=1), "$.born", datetime.date(1991, 1, 1))
    updated_user = dataclasses.replace(ANN, born=datetime.date(1991, 1, 1))
    assert json.mget([USER(id=1), USER(id=2)]) == [updated_user, None]
    with pytest.raises(keyrail.ArgumentError):
        json.set(USER(id=1), "$", {"name": 5})
    json.set(USER(id=1), "$.name", 5)
    with pytest.raises(keyrail.DecodeError):
        json.get(USER(id=1))
    for value_type, value in [(str, "007"), (int, 7), (float, 0.5), (bytes, b'{"as":"is"}')]:
        json.set(keyrail.typed("k", value_type), "$", value)
        assert json.get(keyrail.typed("k", value_type)) == value


@given(name=st.lists(st.sampled_from(SYNTAX), max_size=5).map("".join) | st.text(max_size=4))
@example(name='a","b')
@example(name="a','b")
@example(name="")
def test_path_name_matches_only_its_own_member(create_client, name):
    if "\\" in name or "\0" in name or ('"' in name and "'" in name):
        with pytest.raises(keyrail.ArgumentError):
            JsonPath(name)
        return
    json, path = create_client().json, JsonPath(name)
    other_members = {other_name: {"a": 1} for other_name in ("a", "b") if other_name != name}
    json.set("d", "$", other_members)
    assert (json.get_all("d", path), json.delete("d", path)) == ([], 0)
    json.set("d", path, 7)
    assert (json.get("d"), json.get_all("d", path)) == ({**other_members, name: 7}, [7])
    assert (json.delete("d", path), json.get("d")) == (1, other_members)


@pytest.mark.parametrize(
    "path",
    [
        *("", ".", "a", "$.", "$.*", "$..a", "$[*]", "$[0,1]", "$[0:2]", '$["a","b"]', "$.a\n"),
        *("$[?(@.a)]", "$[-2]", "$[99999999999999999999]", "$" + ".a" * 129, b"$", None),
        JsonPath().each(),
    ],
)
def test_invalid_or_multi_match_path_raises_argument_error(path):
    with pytest.raises(keyrail.ArgumentError):
        documents.set("d", path, 1)


@pytest.mark.parametrize(
    "value", [math.nan, [math.inf], b"x", {"a": 2**64}, -(2**63) - 1, "\ud800", object()]
)
def test_non_json_serializable_value_raises_argument_error(value):
    with pytest.raises(keyrail.ArgumentError):
        documents.set("d", "$", value)


def test_wildcard_path_matches_every_element(create_client):
    json, wildcard = create_client().json, JsonPath().each()
    for document in ([{"v": 1}] * 120, {name: {"v": 1} for name in ("a", "ab", "a-b", "a.v")}):
        json.mset({"d": document, "e": document})
        assert json.delete("d", wildcard / "v") == json.clear("e", wildcard) == len(document)
    with pytest.raises(keyrail.ArgumentError, match="clear"):
        json.delete("d", wildcard)


def test_boundary_values_round_trip(create_client):
    json, value = create_client().json, [2**64 - 1, -(2**63), "9" * 30, "\0", 1e300, 0.1]
    json.set("d", "$", tuple(value))
    assert json.get("d") == value


def test_size_limits_apply_to_json_documents(create_client):
    create_client().json.set("d", "$", "x" * 5000)
    with pytest.raises(keyrail.PolicyError, match="max_value_bytes"):
        create_client(max_value_bytes=1000).json.set("d", "$", "x" * 5000)
    with pytest.raises(keyrail.ReplyTooLarge):
        create_client(max_reply_bytes=4000).json.get("d")
