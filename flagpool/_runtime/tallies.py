"""Counts the calls that ran on flagpool, and those handed back to PyTorch."""

from collections import Counter
from dataclasses import dataclass, field

from flagpool._ops.operators import OPERATORS


@dataclass
class Calls:
    """One operator's calls. `handed_back` counts them by reason."""

    ran: int = 0
    handed_back: Counter[str] = field(default_factory=Counter)


TALLIES = {operator.name: Calls() for operator in OPERATORS}
