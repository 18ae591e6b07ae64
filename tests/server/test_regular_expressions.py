"""Before Python 3.11.5, `(?:...)*+` keeps the text that its last, failed iteration consumed.

Debian 12 ships such a version. `(?>...)*+` means the same, and is correct on all of them.
"""

import importlib
import pkgutil
import re
from re import _constants, _parser

import keyrail.server

SAFE_OPERATIONS = {"ATOMIC_GROUP", "ANY", "IN", "LITERAL", "NOT_LITERAL"}


def has_unsafe_repeat(node):
    if not isinstance(node, tuple | list | _parser.SubPattern):
        return False
    if len(node) == 2 and node[0] is _constants.POSSESSIVE_REPEAT:
        body = node[1][2]
        if len(body) > 1 or str(body[0][0]) not in SAFE_OPERATIONS:
            return True
    return any(map(has_unsafe_repeat, node))


def test_possessive_quantifiers_repeat_only_characters_and_atomic_groups():
    assert has_unsafe_repeat(_parser.parse(r"x(?:a|(?:bc)*+)"))
    patterns = [
        value
        for module in pkgutil.walk_packages(keyrail.server.__path__, "keyrail.server.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, re.Pattern)
    ]
    assert len(patterns) > 10
    for pattern in patterns:
        assert not has_unsafe_repeat(_parser.parse(pattern.pattern, pattern.flags)), pattern
