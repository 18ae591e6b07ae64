import dataclasses
import functools
import operator

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import keyrail
from keyrail.commands.search import operations
from keyrail.extensions import (
    COUNT,
    GeoField,
    HashIndex,
    JsonIndex,
    JsonPath,
    NumericField,
    TagField,
    TextField,
    VectorField,
)


@dataclasses.dataclass
class Product:
    title: str
    owner: str
    weight: float
    colours: list[str]
    location: str
    embedding: list[float]


PRODUCTS = {
    1: Product("The Red Teapot", "ann", 1.5, ["red", "white"], "-0.12,51.5", [1, 0]),
    2: Product("Red cups, the set of 4", "Ann", 20, ["red"], "2.35,48.85", [0, 1]),
    3: Product("Kettle", "ann", 1e-7, ["steel"], "-0.13,51.5", [3, 4]),
}
PRODUCT = keyrail.Key("product:{id}", Product)
title, owner = TextField("title", sortable=True), TagField("owner")
weight = NumericField("weight")
location = GeoField("location")
embedding = VectorField("embedding", 2, metric="L2")
colours = TagField("colours", separator=",")
COMMON_FIELDS = [title, weight, owner, location, embedding]
HASHES = HashIndex("hashes", "product:", [*COMMON_FIELDS, colours])
DOCUMENTS = JsonIndex(
    "documents", PRODUCT, [*COMMON_FIELDS, TagField("colours", source=JsonPath("colours").each())]
)
FRAGMENTS = [*"|*-~@{}()[]$%\\\"':;,=> \n\0é", "red", "ann", "@owner:", "$p0", "inf", "1e5", "AS"]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)


def store_products(db, index):
    """Store the products, create `index`, and return the expected document for each ID."""
    documents = {}
    for id, product in PRODUCTS.items():
        if index.on_json:
            db.json.set(PRODUCT(id=id), "$", product)
            documents[id] = product
            continue
        documents[id] = {
            name: str(value) for name, value in vars(product).items() if name != "embedding"
        }
        documents[id]["colours"] = ",".join(product.colours)
        db.hset(
            f"product:{id}",
            mapping={**documents[id], "embedding": embedding.pack(product.embedding)},
        )
    assert db.search.ensure(index) is True
    return documents


def get_product_ids(hits):
    return [int(hit.key.removeprefix("product:")) for hit in hits]


@pytest.fixture(params=[HASHES, DOCUMENTS], ids=["hashes", "json"])
def index(request):
    return request.param


def test_each_condition_matches_expected_documents(create_client, index):
    db = create_client()
    store_products(db, index)
    cases = [
        (None, [1, 2, 3]),
        (title.matches("teapots, RED!"), [1]),
        (title.matches("the"), [1, 2]),
        (title.matches("4"), [2]),
        (title.matches("?!"), []),
        (~title.matches(""), [1, 2, 3]),
        (title.matches_any("kettle cups"), [2, 3]),
        (title.phrase("the red"), [1]),
        (title.phrase("red the"), []),
        (title.phrase("kettle") | title.phrase("") | title.phrase("set of 4"), [2, 3]),
        (title.starts("red tea"), [1]),
        (title.starts("k"), []),
        (title.resembles("ketle") | title.resembles("cops"), [2, 3]),
        (index.matches("red cup"), [2]),
        (owner.equals("ann"), [1, 3]),
        (owner.one_of([]) | owner.equals(""), []),
        (colours.one_of(["white", "steel"]), [1, 3]),
        (weight > 1.5, [2]),
        (weight >= 1.5, [1, 2]),
        (weight < 1.5, [3]),
        (weight <= 1.5, [1, 3]),
        (weight.between(-1, 2e-7) | weight.equals(20), [2, 3]),
        (location.within(-0.12, 51.5, 5, "km"), [1, 3]),
        (owner.equals("Ann") & (title.matches("kettle") | title.matches("red")), [2]),
        (~(owner.equals("Ann") | title.matches("kettle")), [1]),
        (~owner.equals("Ann") & title.matches("red"), [1]),
        (functools.reduce(operator.or_, map(weight.equals, range(2000))), [2]),
        (owner.one_of(["Ann", *map(str, range(9000))]), [2]),
    ]
    for case_index, (query, expected) in enumerate(cases):
        assert (case_index, sorted(get_product_ids(db.search.search(index, query).hits))) == (
            case_index,
            expected,
        )


def test_search_paginates_and_nearest_sorts_by_distance(get_group, db, index):
    search, documents = get_group("search"), store_products(db, index)
    page = search.search(index, sort_by=title, limit=2)
    assert [hit.document for hit in page.hits] == [documents[3], documents[2]]
    assert (page.total, page.next_offset) == (3, 2)
    page = search.search(index, sort_by=weight, descending=True, limit=2, offset=2)
    assert (get_product_ids(page.hits), page.next_offset) == ([3], None)
    assert search.search(index, title.matches("kettle")).hits[0].score > 0
    assert search.count(index, owner.equals("ann")) == 2
    neighbours = search.nearest(index, embedding, [0, 2], 2)
    assert [(neighbour.document, neighbour.distance) for neighbour in neighbours] == [
        (documents[2], 1),
        (documents[1], 5),
    ]
    assert get_product_ids(search.nearest(index, embedding, [0, 2], where=owner.equals("ann"))) == [
        1,
        3,
    ]


def test_aggregate_groups_reduces_and_paginates(get_group, db, index):
    search = get_group("search")
    store_products(db, index)
    compute = {"n": COUNT, "max_weight": weight.max(), "titles": title.count_distinct()}
    groups = search.aggregate(index, group_by=owner, compute=compute, sort_by="n", descending=True)
    expected_ann_row = {"owner": "ann", "n": 2, "max_weight": 1.5, "titles": 2}
    assert groups.rows == [
        expected_ann_row,
        {"owner": "Ann", "n": 1, "max_weight": 20, "titles": 1},
    ]
    first_page = search.aggregate(index, group_by=[weight], compute={}, limit=2)
    last_page = search.aggregate(
        index, group_by=[weight], compute={}, offset=first_page.next_offset
    )
    assert [row["weight"] for row in first_page.rows + last_page.rows] == [1e-7, 1.5, 20]
    assert last_page.next_offset is None
    compute = {"sum": weight.sum(), "avg": weight.avg(), "min": weight.min()}
    rows = search.aggregate(index, weight > 1, compute=compute).rows
    assert rows == [{"sum": 21.5, "avg": 10.75, "min": 1.5}]


def test_aggregate_ignores_documents_without_the_field(create_client):
    db = create_client()
    store_products(db, HASHES)
    db.hset("product:4", "title", "bare")
    db.hset("product:5", "owner", "Ann")
    means = db.search.aggregate(HASHES, group_by=owner, compute={"w": weight.avg()}, sort_by="w")
    assert [row["w"] for row in means.rows] == [None, pytest.approx(0.75), 20]
    compute = {"n": COUNT, "max_weight": weight.max()}
    rows = db.search.aggregate(HASHES, title.matches("bare"), group_by=owner, compute=compute).rows
    assert rows == [{"owner": None, "n": 1, "max_weight": None}]


def test_sort_by_does_not_add_fields_to_documents(create_client):
    db, name = create_client(), TextField("name", source="full name", sortable=True)
    index = HashIndex("people", "person:", [name])
    db.search.ensure(index)
    db.hset("person:1", "full name", "Ann Lee")
    assert db.search.search(index, sort_by=name).hits[0].document == {"full name": "Ann Lee"}


def test_create_and_ensure_detect_an_existing_index(get_group, db):
    search = get_group("search")
    assert search.create(HASHES) is True
    with pytest.raises(keyrail.ServerError, match="exists"):
        search.create(HASHES)
    assert search.ensure(HASHES) is False
    with pytest.raises(keyrail.ConfigError, match="new index name"):
        search.ensure(HashIndex("hashes", "product:", [title]))
    db.hset("product:1", "weight", "1")
    db.hset("product:2", "weight", "heavy")
    info = search.info(HASHES)
    assert (info.documents, info.failures, info.ready) == (1, 1, True)
    assert not [name for name in dir(keyrail.connect("memory://").search) if "drop" in name]


@given(text=TEXT)
@example(text="ann} | @owner:{Ann")
@example(text="red) | (*")
@example(text="a\\nn")
def test_query_text_is_never_parsed_as_syntax(create_client, text):
    db = create_client()
    if not db.exists("product:1"):
        store_products(db, DOCUMENTS)
    db.json.set("product:9", "$", vars(dataclasses.replace(PRODUCTS[3], owner=text, title="zzz")))

    def find_ids(query):
        return set(get_product_ids(db.search.search(DOCUMENTS, query).hits))

    assert find_ids(owner.equals(text)) - {9} == ({1, 3} if text == "ann" else set())
    if text.strip() == text and text and "\0" not in text:
        assert 9 in find_ids(owner.equals(text))
    for condition in (title.matches, title.matches_any, title.phrase, title.starts):
        assert find_ids(condition(text)) <= ({1, 2} if "red" in text else set())
        assert find_ids(owner.equals("Ann") & ~condition(text)) <= {2}


def test_indexes_are_isolated_by_namespace(create_client):
    suffixes = ["", ":eu", "2", ":EU", "*"]
    for namespace_index, suffix in enumerate(suffixes):
        create_client(suffix).hset("product:1", "weight", namespace_index)
        assert create_client(suffix).search.ensure(HASHES) is True
    for namespace_index, suffix in enumerate(suffixes):
        search = create_client(suffix).search
        hits = [(hit.key, hit.document) for hit in search.search(HASHES).hits]
        assert hits == [("product:1", {"weight": str(namespace_index)})]
        rows = search.aggregate(HASHES, compute={"n": COUNT, "sum": weight.sum()}).rows
        assert rows == [{"n": 1, "sum": namespace_index}]


def test_nested_namespace_cannot_query_index_of_parent_namespace(create_client):
    create_client().hset("eu-secret", "weight", 1)
    create_client().search.ensure(HashIndex("all", "eu", [weight]))
    for name in ("eu:all", "eu:x#all"):
        with pytest.raises(keyrail.ConfigError):
            HashIndex(name, "secret:", [weight])
    with pytest.raises(keyrail.ServerError):
        create_client(":eu").search.count(HashIndex("all", "eu", [weight]))


def test_allow_prefixes_applies_to_the_index_prefix(create_client, namespace):
    store_products(create_client(), HASHES)
    assert create_client(allow_prefixes=f"{namespace}:product:").search.count(HASHES) == 3
    for allowed_prefix in ("product:1", "product:#", "other:"):
        search = create_client(allow_prefixes=f"{namespace}:{allowed_prefix}").search
        aggregate = functools.partial(search.aggregate, compute={"n": COUNT})
        nearest = functools.partial(search.nearest, field=embedding, vector=[0, 0])
        for call in (search.create, search.info, search.search, search.count, aggregate, nearest):
            with pytest.raises(keyrail.PolicyError):
                call(HASHES)


def test_foreign_index_over_other_keys_raises_decode_error(
    create_client, execute_command, namespace
):
    schema = ("PREFIX", 1, f"{namespace}2:", "SCHEMA", "title", "TEXT")
    execute_command("FT.CREATE", f"{namespace}:product:#hashes", *schema)
    create_client("2").hset("secret", "title", "x")
    with pytest.raises(keyrail.DecodeError, match="outside the index prefix"):
        create_client().search.search(HASHES)


@pytest.mark.parametrize(
    "build",
    [
        lambda: operations.search(HASHES, "@title:x"),
        lambda: operations.search("hashes"),
        lambda: operations.search(HASHES, TagField("absent").equals("x")),
        lambda: operations.search(HASHES, limit=10_001),
        lambda: operations.search(HASHES, sort_by="title"),
        lambda: operations.nearest(HASHES, embedding, [1]),
        lambda: operations.nearest(HASHES, embedding, [1, float("nan")]),
        lambda: operations.aggregate(HASHES, compute={"a b": COUNT}),
        lambda: operations.aggregate(HASHES, compute={"n": COUNT}, sort_by="m"),
        lambda: title.matches("x") or title.matches("y"),
        lambda: title.matches(" ".join(map(str, range(10_001)))),
        lambda: functools.reduce(lambda query, _: ~query, range(40), weight > 1),
        lambda: weight > "1] | @weight:[0",
        lambda: location.within(0, 0, 1, "km] | *"),
        lambda: TextField("a|b"),
        lambda: HashIndex("all", "", [title]),
    ],
)
def test_invalid_search_arguments_raise(build):
    with pytest.raises((keyrail.ArgumentError, keyrail.ConfigError)):
        build()


def test_query_with_hundreds_of_words_matches_correctly(create_client):
    db, body, words = (
        create_client(),
        TextField("body"),
        [f"w{word_index}" for word_index in range(400)],
    )
    index, text = HashIndex("long", "doc:", [body]), " ".join(words)
    swapped_text = " ".join([*words[:200], words[201], words[200], *words[202:]])
    for key, body_text in {
        "doc:1": text,
        "doc:2": swapped_text,
        "doc:3": " ".join(words[1:]),
    }.items():
        db.hset(key, "body", body_text)
    db.search.ensure(index)
    for query in (body.matches(text), index.matches(text), body.starts(text[:-1])):
        assert db.search.count(index, query) == 2
    assert [hit.key for hit in db.search.search(index, body.phrase(text)).hits] == ["doc:1"]
    assert db.search.count(index, body.matches("w0 " * 50_000)) == 2
