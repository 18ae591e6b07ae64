import json

import pytest

import keyrail
from keyrail.adapter import Adapter
from keyrail.extensions import HashIndex, JsonIndex, NumericField, TagField, TextField, VectorField

FIELDS = [TextField("title"), TagField("owner"), NumericField("price")]


def test_json_verbs_return_expected_results(create_client):
    call = Adapter(create_client(), allow_write=True).call
    assert call("json_set", ["d", "$", {"n": 1, "l": [], "s": "007"}]) == {"ok": True}
    assert call("json_merge", ["d", "$", '{"f": 1.5}']) == {"ok": True}
    assert [call("json_incr", ["d", "$.n", "2"]), call("json_append", ["d", "$.l", '"x"'])] == [
        3,
        1,
    ]
    steps = '[{"verb": "json_set", "args": ["d", "$.o", {"f": [2.5]}]}]'
    assert call("transaction", [steps])["results"] == [True]
    assert call("json_delete", ["d", "$.n"]) == {"deleted": 1}
    assert call("json_get", ["d"]) == {"l": ["x"], "s": "007", "f": 1.5, "o": {"f": [2.5]}}
    assert [call("json_get", ["d", path]) for path in ("$.s", "$.none")] == ["007", None]
    assert call("json_get", ["none"]) is None
    for args in (["d", "$..f", "1"], ["d", "$", "not json"], ["d", "$", "NaN"]):
        with pytest.raises(keyrail.ArgumentError):
            call("json_set", args)


@pytest.mark.parametrize("verb", ["json_set", "json_merge", "json_incr", "json_append"])
def test_json_write_to_missing_path_raises_no_such_path(create_client, verb):
    call = Adapter(create_client(), allow_write=True).call
    call("json_set", ["d", "$", {"n": 1}])
    with pytest.raises(keyrail.Error) as error:
        call(verb, ["d", "$.no.such", 1])
    assert (error.value.code, error.value.outcome) == ("NO_SUCH_PATH", "ran")
    assert call("json_incr", ["d", "$.n", -1]) == 0


def test_large_document_is_read_in_chunks(create_client):
    document = {"text": "é" * 3000}
    create_client().json.set("d", "$", document)
    call, chunks = Adapter(create_client(), max_output_bytes=1024).call, []
    chunk = call("json_get", ["d"])
    while isinstance(chunk, dict):
        chunks.append(chunk["value"])
        chunk = call(chunk["next"]["verb"], chunk["next"]["args"])
    assert len(chunks) > 5
    assert json.loads("".join([*chunks, chunk])) == document


@pytest.mark.parametrize("index_class", [HashIndex, JsonIndex])
def test_search_verbs_filter_sort_and_paginate(create_client, namespace, index_class):
    db, embedding = create_client(), VectorField("embedding", 1)
    documents = [
        {"title": f"pot {'x' * 200}", "owner": f"o{document_index % 2}", "price": document_index}
        for document_index in range(9)
    ]
    for document_index, document in enumerate(documents):
        if index_class is JsonIndex:
            db.json.set(f"p:{document_index}", "$", document)
        else:
            db.hset(f"p:{document_index}", mapping={**document, "embedding": embedding.pack([1])})
            document["price"] = str(document_index)
    db.search.ensure(index_class("all", "p:", [*FIELDS, embedding]))
    call = Adapter(db, max_output_bytes=1024).call
    assert call("search_info", ["p:", "all"])["fields"]["owner"] == "tag"
    where = '{"owner": ["o1"], "price": [1.5, null], "title": "pots"}'
    result = call("search", ["p:", "all", "pot", where, "price", "true"])
    assert [hit["key"] for hit in result["hits"]] == ["p:7", "p:5", "p:3"]
    assert call("search", ["p:", "all", "* | @owner:{o1}"])["total"] == 0
    pages = [call("search", {"prefix": "p:", "index": "all", "sort_by": "price"})]
    while next_call := pages[-1]["next"]:
        pages.append(call(next_call["verb"], next_call["args"]))
    assert len(pages) > 1
    assert [hit["document"] for page in pages for hit in page["hits"]] == documents
    with pytest.raises(keyrail.ArgumentError, match="fields are"):
        call("search", ["p:", "all", None, {"colour": "red"}])
    for verb in ("search", "search_info"):
        with pytest.raises(keyrail.PolicyError):
            Adapter(db, allow_prefixes=f"{namespace}:p:1").call(verb, ["p:", "all"])


@pytest.mark.parametrize("index_class", [HashIndex, JsonIndex])
def test_vector_search_returns_nearest_documents(create_client, index_class):
    db, embedding = create_client(), VectorField("embedding", 2, metric="L2")
    for number in range(8):
        document = {"title": f"pot {'x' * 200}", "owner": f"o{number % 2}"}
        if index_class is JsonIndex:
            db.json.set(f"p:{number}", "$", {**document, "embedding": [number, 0]})
        else:
            db.hset(f"p:{number}", mapping={**document, "embedding": embedding.pack([number, 0])})
    db.search.ensure(index_class("all", "p:", [*FIELDS, embedding]))
    call = Adapter(db, max_output_bytes=1024).call
    hits = call("vector_search", ["p:", "all", "[4.5, 0]", 2, "pot", {"owner": "o1"}])["hits"]
    assert [(hit["key"], hit["distance"]) for hit in hits] == [("p:5", 0.25), ("p:3", 2.25)]
    assert hits[0]["document"]["owner"] == "o1"
    hits = call("vector_search", {"prefix": "p:", "index": "all", "vector": [0, 0]})["hits"]
    assert [hit["key"] for hit in hits] == [f"p:{number}" for number in range(8)]
    next_call = hits[-1]["document"]["next"]
    assert "o1" in str(call(next_call["verb"], next_call["args"]))
    assert call("search", {"prefix": "p:", "index": "all", "text": ""})["total"] == 8
    with pytest.raises(keyrail.ArgumentError, match="must have 2 components, not 3"):
        call("vector_search", ["p:", "all", [1, 2, 3]])
    with pytest.raises(keyrail.ArgumentError, match=r"vector fields: \['embedding'\]"):
        call("vector_search", ["p:", "all", [1, 2], 1, None, None, "title"])


def test_max_ttl_applies_to_json_writes_that_change_document(create_client):
    db = create_client()
    call = Adapter(db, allow_write=True, max_ttl=600).call
    for verb, path, expected_result in [
        ("json_set", "$.n", {"ok": True}),
        ("json_merge", "$.n", {"ok": True}),
        ("json_incr", "$.n", 3),
        ("json_append", "$.l", 1),
    ]:
        db.json.set(verb, "$", {"n": 1, "l": []})
        with pytest.raises(keyrail.Error, match="nothing was written"):
            call(verb, [verb, "$.no.such", 2])
        assert db.ttl(verb) == -1
        assert call(verb, [verb, path, 2]) == expected_result
        assert 0 < db.ttl(verb) <= 600
