"""Determine which verbs `deny_verbs` closes, so that no other verb has a denied verb's effect.

The implications are applied once, not transitively. Denying `hdel` closes `delete`, which can
remove a hash's fields, but it leaves `lpop` open.
"""

from collections.abc import Collection

REMOVAL_VERBS = ("delete", "hdel", "lpop", "rpop", "srem", "zrem", "json_delete")
_SEARCH_VERBS = ("search", "vector_search")

# Each row has verbs that are equivalent to each other, then other verbs with the same effect.
_EFFECTS = (
    (("get", "getrange"), ("incr", "decr")),
    (("hget", "hmget"), ("hscan", *_SEARCH_VERBS)),
    (("hscan",), _SEARCH_VERBS),
    (("lindex", "lrange"), ("lpop", "rpop")),
    (("xrange", "xrevrange", "xread"), ("xreadgroup", "xautoclaim")),
    (("json_get",), ("json_incr", *_SEARCH_VERBS)),
    (("scan",), _SEARCH_VERBS),
    (("search",), ("vector_search",)),
    (("set",), ("incr", "decr")),
    (("incr", "decr"), ()),
    (("lpush", "rpush"), ()),
    (("json_set", "json_merge"), ("json_incr", "json_append")),
    (("delete",), REMOVAL_VERBS),  # removing a collection's last element deletes its key
    (("lpop", "rpop"), ("delete",)),
    *(((name,), ("delete",)) for name in ("hdel", "srem", "zrem", "json_delete")),
)


def expand_denied_verbs(denied_verbs: Collection[str]) -> dict[str, str]:
    """Map each verb that must be refused to the member of `denied_verbs` that is the cause."""
    implied_causes = {
        closed_verb: denied_verb
        for equivalent_verbs, other_verbs in _EFFECTS
        for denied_verb in denied_verbs
        if denied_verb in equivalent_verbs
        for closed_verb in (*equivalent_verbs, *other_verbs)
    }
    return implied_causes | {name: name for name in denied_verbs}
