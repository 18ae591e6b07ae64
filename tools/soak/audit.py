"""Compare the reported outcome of each write with the tokens that the server stored."""

from collections import Counter
from collections.abc import Iterator

from soak.records import OK, Finding, Write


class TokenAudit:
    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.stored_tokens: Counter[str] = Counter()
        self.delivered_tokens: Counter[str] = Counter()
        self.loss_windows: list[tuple[float, float]] = []
        """When a volatile store may lose writes: from each last collection until its exit."""

    def count_outcomes(self) -> Counter[str]:
        """Count the tokens with each outcome, and those with an unknown outcome that are stored."""
        counts: Counter[str] = Counter()
        for write in self.writes:
            for token, outcome in zip(write.tokens, write.outcomes, strict=True):
                counts[outcome] += 1
                counts["unknown, and present"] += (
                    outcome == "unknown" and token in self.stored_tokens
                )
        return counts

    def find_violations(self) -> Iterator[Finding]:
        """Yield each violation. Call this after all writes have ended and `stored` is complete."""
        for write in self.writes:
            yield from self._verify_write(write)
        sent_tokens = {token for write in self.writes for token in write.tokens}
        for token in (self.stored_tokens.keys() | self.delivered_tokens.keys()) - sent_tokens:
            yield Finding("no outcome", token)
        for category, counts in (
            ("applied twice", self.stored_tokens),
            ("delivered twice", self.delivered_tokens),
        ):
            yield from (Finding(category, token) for token, count in counts.items() if count > 1)

    def _verify_write(self, write: Write) -> Iterator[Finding]:
        may_be_lost = any(
            write.ended_at >= start and write.started_at <= end for start, end in self.loss_windows
        )
        for token, outcome in zip(write.tokens, write.outcomes, strict=True):
            is_present = token in self.stored_tokens or token in self.delivered_tokens
            if outcome == "not_run" and is_present:
                yield Finding("not_run, but present", token)
            elif (outcome in (OK, "ran") or token in self.delivered_tokens) and not (
                token in self.stored_tokens or may_be_lost
            ):
                yield Finding("acknowledged, but lost", token)
        if write.is_atomic and len({token in self.stored_tokens for token in write.tokens}) > 1:
            yield Finding("partial transaction", write.tokens[0])
