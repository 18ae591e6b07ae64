"""The types of `db.json`, `db.search`, `db.timeseries` and the probabilistic data structures."""

from keyrail.commands.json.paths import JsonPath
from keyrail.commands.probabilistic.bloom import BloomInfo
from keyrail.commands.probabilistic.count_min import CountMinInfo
from keyrail.commands.probabilistic.cuckoo import CuckooInfo
from keyrail.commands.probabilistic.t_digest import TDigestInfo
from keyrail.commands.probabilistic.top_k import TopKInfo, TopKItem
from keyrail.commands.search.fields import (
    COUNT,
    GeoField,
    NumericField,
    SearchField,
    TagField,
    TextField,
    VectorField,
)
from keyrail.commands.search.indexes import HashIndex, Index, JsonIndex
from keyrail.commands.search.queries import Query
from keyrail.commands.search.results import Groups, Hit, IndexInfo, Neighbour, SearchPage
from keyrail.commands.timeseries.ranges import Series
from keyrail.commands.timeseries.samples import Sample
from keyrail.commands.timeseries.series import Rule, SeriesInfo

__all__ = [
    "COUNT",
    "BloomInfo",
    "CountMinInfo",
    "CuckooInfo",
    "GeoField",
    "Groups",
    "HashIndex",
    "Hit",
    "Index",
    "IndexInfo",
    "JsonIndex",
    "JsonPath",
    "Neighbour",
    "NumericField",
    "Query",
    "Rule",
    "Sample",
    "SearchField",
    "SearchPage",
    "Series",
    "SeriesInfo",
    "TDigestInfo",
    "TagField",
    "TextField",
    "TopKInfo",
    "TopKItem",
    "VectorField",
]
