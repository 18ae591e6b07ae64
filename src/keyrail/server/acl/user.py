"""An ACL user: its flags, password hashes and selectors."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from hmac import compare_digest

from keyrail.catalog import CommandSpec
from keyrail.server.acl.selector import COMMAND_DENIAL, Denial, RuleError, Selector

DEFAULT_USERNAME = b"default"
UNRESTRICTED_RULES = (b"on", b"~*", b"&*", b"+@all")

_PASSWORD_HASH = re.compile(rb"[0-9a-f]{64}")
_INVALID_HASH_REASON = (
    "The password hash must be exactly 64 characters and contain only lowercase hexadecimal "
    "characters"
)


class InvalidRuleError(ValueError):
    """The rule at `index` in a list of rules is invalid. `rule` may contain a password."""

    def __init__(self, reason: str, rule: bytes, index: int) -> None:
        super().__init__(reason)
        self.rule = rule
        self.index = index


class UnmatchedParenthesisError(InvalidRuleError):
    """A selector starts at `index`, and does not end."""


class User:
    """A new user is disabled, has no password, and may run no command."""

    def __init__(self, name: bytes, allows_all_channels: bool = False) -> None:
        self.name = name
        self._reset(allows_all_channels)
        self.is_restricted = True
        """False if every request is allowed, so that `find_denial` need not be called."""

    def _reset(self, allows_all_channels: bool) -> None:
        self.is_enabled = self.accepts_any_password = False
        self.password_hashes: dict[bytes, None] = {}
        """The hexadecimal SHA-256 digests, as an ordered set."""
        self.payload_flag = b"sanitize-payload"  # only reported: payloads are always validated
        self.selectors = [Selector(allows_all_channels)]
        """The root selector, followed by those that were given in parentheses."""

    def assign(self, other: "User") -> None:
        """Replace all of this user's state with a copy of `other`'s."""
        self.is_enabled, self.accepts_any_password = other.is_enabled, other.accepts_any_password
        self.password_hashes, self.payload_flag = other.password_hashes.copy(), other.payload_flag
        self.selectors = [selector.copy() for selector in other.selectors]
        self.is_restricted = other.is_restricted

    @property
    def is_open(self) -> bool:
        """Whether a client can authenticate as this user without knowing a password."""
        return self.is_enabled and self.accepts_any_password

    def verify_password(self, password: bytes) -> bool:
        """Return whether the user is enabled and accepts `password`."""
        digest = _hash_password(password)
        is_known = any(compare_digest(digest, stored) for stored in self.password_hashes)
        return self.is_enabled and (is_known or self.accepts_any_password)

    def find_denial(self, spec: CommandSpec, arguments: Sequence[bytes]) -> Denial | None:
        """Return None if a selector allows the request, and otherwise the most specific denial."""
        furthest_denial = COMMAND_DENIAL
        for selector in self.selectors:
            denial = selector.find_denial(spec, arguments)
            if denial is None:
                return None
            if denial.argument_index > furthest_denial.argument_index:
                furthest_denial = denial
        return furthest_denial

    def allows_channel(self, name: bytes, is_pattern: bool) -> bool:
        return any(selector.allows_channel(name, is_pattern) for selector in self.selectors)

    def can_read_all_keys(self, spec: CommandSpec, arguments: Sequence[bytes]) -> bool:
        """Return whether one selector allows both the request and reading any other key."""
        return any(
            selector.can_read_all_keys() and selector.find_denial(spec, arguments) is None
            for selector in self.selectors
        )

    def apply_rules(self, rules: Sequence[bytes], allows_all_channels: bool = False) -> None:
        """Apply `rules` in order. `allows_all_channels` is the initial state of a new selector.

        Raise InvalidRuleError, with the earlier rules still applied, if one is invalid.
        """
        for index, rule in list(_join_selectors(rules)):
            try:
                self._apply_rule(rule, allows_all_channels)
            except RuleError as error:
                raise InvalidRuleError(str(error), rule, index) from None
        self.is_restricted = not any(selector.allows_everything for selector in self.selectors)

    def _apply_rule(self, rule: bytes, allows_all_channels: bool) -> None:
        keyword = rule.lower()
        if keyword in (b"on", b"off"):
            self.is_enabled = keyword == b"on"
        elif keyword in (b"nopass", b"resetpass"):
            self.accepts_any_password, self.password_hashes = keyword == b"nopass", {}
        elif keyword in (b"sanitize-payload", b"skip-sanitize-payload"):
            self.payload_flag = keyword
        elif keyword == b"reset":
            self._reset(allows_all_channels)
        elif keyword == b"clearselectors":
            del self.selectors[1:]
        elif rule.startswith((b">", b"#")):
            self.password_hashes[_parse_password_rule(rule)] = None
            self.accepts_any_password = False
        elif rule.startswith((b"<", b"!")):
            if (digest := _parse_password_rule(rule)) not in self.password_hashes:
                raise RuleError(
                    "The password you are trying to remove from the user does not exist"
                )
            del self.password_hashes[digest]
        elif rule.startswith(b"("):
            selector = Selector(allows_all_channels)
            for selector_rule in rule[1:-1].split():
                selector.apply_rule(selector_rule)
            self.selectors.append(selector)
        elif rule:
            self.selectors[0].apply_rule(rule)

    def list_flags(self) -> list[bytes]:
        password_flags = [b"nopass"] if self.accepts_any_password else []
        return [b"on" if self.is_enabled else b"off", *password_flags, self.payload_flag]

    def format_line(self) -> bytes:
        """Return this user's line in ACL LIST and in an ACL file."""
        root_rules, *other_rules = (selector.format_rules() for selector in self.selectors)
        words = [b"user", self.name, *self.list_flags()]
        words += [b"#" + digest for digest in self.password_hashes]
        return b" ".join([*words, root_rules, *(b"(%b)" % rules for rules in other_rules)])


def create_unrestricted_user(password: bytes = b"") -> User:
    """Return a `default` user that may run everything. It is open if `password` is empty."""
    user = User(DEFAULT_USERNAME)
    user.apply_rules([*UNRESTRICTED_RULES, *build_password_rules(password)])
    return user


def build_password_rules(password: bytes) -> list[bytes]:
    """Return the rules that are equivalent to setting `requirepass` to `password`."""
    return [b"resetpass", b">" + password] if password else [b"nopass"]


def _hash_password(password: bytes) -> bytes:
    return hashlib.sha256(password).hexdigest().encode()


def _parse_password_rule(rule: bytes) -> bytes:
    """Return the digest of the password in `rule`, which has either a password or a digest."""
    if rule.startswith((b">", b"<")):
        return _hash_password(rule[1:])
    if not _PASSWORD_HASH.fullmatch(rule, 1):
        raise RuleError(_INVALID_HASH_REASON)
    return rule[1:]


def _join_selectors(rules: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each rule with its index, joining a selector that spans several of `rules`."""
    selector_start = None
    for index, rule in enumerate(rules):
        if selector_start is None and rule.startswith(b"("):
            selector_start = index
        if selector_start is None:
            yield index, rule
        elif rule.endswith(b")"):
            yield selector_start, b" ".join(rules[selector_start : index + 1])
            selector_start = None
    if selector_start is not None:
        raise UnmatchedParenthesisError(
            "Unmatched parenthesis in acl selector", rules[selector_start], selector_start
        )
