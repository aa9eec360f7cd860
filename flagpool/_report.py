"""Counts the calls that ran on flagpool, and those handed back to PyTorch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from flagpool._ops.operators import OPERATORS


@dataclass
class Calls:
    """One operator's calls. `handed_back` counts them by reason."""

    ran: int = 0
    handed_back: Counter[str] = field(default_factory=Counter)


TALLIES = {operator.name: Calls() for operator in OPERATORS}


class Report(Mapping[str, Calls]):
    """A snapshot that maps the name of each ATen operator that was called to its calls. It prints as a table."""

    def __init__(self, calls: dict[str, Calls]) -> None:
        self._calls = calls

    def __getitem__(self, name: str) -> Calls:
        return self._calls[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def __repr__(self) -> str:
        if not self:
            return "flagpool saw no pooling calls"
        rows = [("operator", "flagpool", "PyTorch", "reason")]
        for name, calls in self.items():
            reasons = "; ".join(f"{reason} ({count})" for reason, count in calls.handed_back.most_common())
            rows.append((name, str(calls.ran), str(calls.handed_back.total()), reasons))
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:<{width}}  {ran:>9}  {back:>9}  {why}".rstrip() for name, ran, back, why in rows)


def report(*, reset: bool = False) -> Report:
    """The pooling calls that flagpool has seen in this process. `reset=True` also starts the counts afresh."""
    seen = {}
    for name, tally in TALLIES.items():
        if tally.ran or tally.handed_back:
            seen[name] = Calls(tally.ran, Counter(dict(tally.handed_back)))
        if reset:
            tally.ran, tally.handed_back = 0, Counter()
    return Report(seen)
