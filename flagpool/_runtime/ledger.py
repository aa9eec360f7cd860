"""The calls that have been seen: what becomes of each, and how often it has come."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from flagpool._ops.calls import Call
from flagpool._ops.operators import OPERATORS
from flagpool._runtime.executable import Executable
from flagpool._runtime.native import replay
from flagpool._runtime.native.layout import SHARED, SLOTS
from flagpool._runtime.resizing import Pattern

UNLISTED = ""  # as the reason for a call that is none of flagpool's business


@dataclass
class Calls:
    """One operator's calls. `handed_back` counts them by reason."""

    ran: int = 0
    handed_back: Counter[str] = field(default_factory=Counter)

    def add(self, count: int, reason: str | None) -> None:
        if reason is None:
            self.ran += count
        elif count and reason != UNLISTED:
            self.handed_back[reason] += count


@dataclass(eq=False)
class Entry:
    call: Call
    executable: Executable | None
    reason: str | None  # why it has none
    most_cells: int = 0  # if it stands for all the new sizes of a kind: those that it leaves to stock
    is_tailored: bool = False  # its plan was made for this very size
    slot: int = -1  # under which replay knows it, and counts its replays
    runs: int = 0  # in Python
    recomputed: tuple[Call, ...] = ()  # the latest sizes of its kind that were due for a plan inside a backward
    patterns: tuple[Pattern, ...] = ()  # if it stands for the new sizes of a kind that repay a plan
    resized_from: "Entry | None" = None  # the one that has the pattern of its plan
    _tallied_replays: int = 0
    _uses_at_last_look: int = 1

    @property
    def uses(self) -> int:
        return self.runs + (SHARED.replays[self.slot] if self.slot >= 0 else 0)

    def has_gone_cold(self) -> bool:
        """Whether it has not been used since this was last asked."""
        before, self._uses_at_last_look = self._uses_at_last_look, self.uses
        return self._uses_at_last_look <= before

    def untallied_replays(self) -> int:
        before, self._tallied_replays = self._tallied_replays, SHARED.replays[self.slot]
        return self._tallied_replays - before


class Ledger:
    """It holds so many entries. A hand goes round them, and a new one takes the place of the first that is cold."""

    def __init__(self, slots: int = SLOTS) -> None:
        self.entries: dict[Call, Entry] = {}
        self._slots: list[Entry | None] = [None] * slots
        self._hand = itertools.cycle(range(slots))
        self._tallies = {operator.name: Calls() for operator in OPERATORS}

    def add(self, entry: Entry) -> Entry:
        for slot in itertools.islice(self._hand, len(self._slots) + 1):
            if (holder := self._slots[slot]) is None or holder.has_gone_cold():
                break
        self._evict(slot)
        entry.slot, self._slots[slot] = slot, entry
        self.entries[entry.call] = entry
        return entry

    def clear(self, matches: Callable[[Call], bool] = bool) -> None:
        for slot, holder in enumerate(self._slots):
            if holder and matches(holder.call):
                self._evict(slot)

    def holds(self, entry: Entry) -> bool:
        return self._slots[entry.slot] is entry

    def count(self, call: Call, reason: str | None) -> None:
        self._tallies[call.operator.name].add(1, reason)

    def tallies(self) -> dict[str, Calls]:
        """By the name of the operator, with the calls that were replayed. Changes to it last."""
        for entry in filter(None, self._slots):
            self._tally(entry)
        return self._tallies

    def _tally(self, entry: Entry) -> None:
        self._tallies[entry.call.operator.name].add(entry.untallied_replays(), entry.reason)

    def _evict(self, slot: int) -> None:
        if holder := self._slots[slot]:
            replay.forget(slot)
            self._tally(holder)
            holder.runs, holder.slot = holder.uses, -1
            self._slots[slot], SHARED.replays[slot] = None, 0
            self.entries.pop(holder.call, None)
