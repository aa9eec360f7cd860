"""Tells a call whose sizes keep changing from one that repeats. It counts, and never looks at the clock."""

import itertools
import math
from collections import deque
from enum import IntEnum

from flagpool._ops.calls import Call
from flagpool._ops.layouts import Layout
from flagpool._ops.operators import Form, Operator
from flagpool._problem.strides import suggests_channels_last
from flagpool._problem.traced import greatest
from flagpool._runtime.ledger import Entry
from flagpool._runtime.native.layout import SHARED, SIGHTINGS, SLOTS, Recurrence

_SETTLED = 64  # uses, after which a size is one of the program's own. A network may repeat a passing one in each block
_NEAR = 1.9  # the levels of a pyramid differ by more than this, in cells and along some axis
_PASSING_SIZES = 8  # of one kind of call
_PASSING_CALLS = 32  # of one operator, each made at most twice: then windows or channels change with the sizes
_MOST_KINDS = 1024


class Sizes(IntEnum):
    FIXED = 0  # each gets a search, and kernels, of its own
    VARYING = 1  # they share both
    FLEETING = 2  # and one that cannot repay its planning is left to stock until it recurs


def kind_of(call: Call) -> Call:
    """The call without its sizes. `plans.h` must tell apart any two that this does."""
    image, family, options = call.input, call.operator.family, call.forward_options
    is_channels_last = len(image.shape) in (4, 5) and suggests_channels_last(image.shape, image.strides)
    channels = [0] * len(image.shape)
    channels[-family.dims - 1 : -family.dims] = image.shape[-family.dims - 1 : -family.dims]
    weight = call.weight and call.weight._replace(strides=(), aligned=True)
    unsized = Layout(tuple(channels), (), image.dtype, image.device)
    return Call(call.operator, options, unsized, weight=weight, is_channels_last=is_channels_last)


def cells_of(call: Call) -> int:
    return greatest(0, *[math.prod(tensor.shape) for tensor in call.tensors.values()])


class History:
    def __init__(self) -> None:
        self._by_kind: dict[Call, dict[tuple[int, ...], Entry]] = {}  # the latest sizes that have not settled
        self._by_operator: dict[Operator, deque[Entry]] = {}

    def sizes(self, call: Call) -> Sizes:
        """For a call that is new."""
        kind = _in_any_form(call)
        latest = list(self._by_operator.get(kind.operator, ()))
        others = [it for it, entry in list(self._by_kind.get(kind, {}).items()) if entry.uses < _SETTLED]
        others = [shape for shape in others if shape != call.input.shape]
        if len(others) >= _PASSING_SIZES or (len(latest) == _PASSING_CALLS and all(it.uses <= 2 for it in latest)):
            return Sizes.FLEETING
        pairs = itertools.combinations([*others, call.input.shape], 2)
        return Sizes.VARYING if any(itertools.starmap(_are_near, pairs)) else Sizes.FIXED

    def add(self, entry: Entry) -> None:
        kind = _in_any_form(entry.call)
        earlier = [each for each in self._by_kind.pop(kind, {}).items() if each[1].uses < _SETTLED]
        self._by_kind[kind] = dict([*earlier[-_PASSING_SIZES:], (tuple(entry.call.input.shape), entry)])
        self._by_operator.setdefault(kind.operator, deque(maxlen=_PASSING_CALLS)).append(entry)
        if len(self._by_kind) > _MOST_KINDS:
            self._by_kind.pop(next(iter(self._by_kind)), None)


def has_recurred(call: Call, kind: Entry) -> bool:
    """Or else notes that it has come once more. `plans.h` does the same in the same table, so either may see a call."""
    tag = _tag(call, kind.slot)
    seen = SHARED.sightings[(tag >> 32) % SIGHTINGS]
    is_same = seen.tag == tag
    streak = 1 + seen.streak * (is_same and SHARED.sighted - seen.at <= Recurrence.GAP)
    credit = 1 + seen.credit * is_same + Recurrence.CREDIT // Recurrence.STREAK * cells_of(call) // kind.most_cells
    if streak >= Recurrence.STREAK or credit >= Recurrence.CREDIT:
        return True
    SHARED.sighted += 1
    seen.tag, seen.at, seen.streak, seen.credit = tag, SHARED.sighted, streak, credit
    return False


def note_as_early(call: Call) -> None:
    """It was planned before replay was there, which must not take it for a new size of its kind."""
    SHARED.early[SHARED.early_count % SLOTS] = _tag(call, 0)
    SHARED.early_count += 1


def _tag(call: Call, tag: int) -> int:
    for size in itertools.chain(*[tensor.shape for tensor in call.tensors.values()]):
        tag = (tag + size) * Recurrence.MULTIPLIER % 2**63
    return tag


def _are_near(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    cells, *sides = (
        max(pair) < _NEAR * min(pair) for pair in [(math.prod(one), math.prod(other)), *zip(one, other, strict=True)]
    )
    return cells or all(sides)


def _in_any_form(call: Call) -> Call:
    """Nor does a window over the whole input make a kind of its own for each size."""
    options, spatial = call.options, tuple(call.input.shape[-call.operator.family.dims :])
    if options.kernel_size == spatial:
        options = options._replace(kernel_size=(), stride=())
    return kind_of(call._replace(operator=call.operator._replace(form=Form.ATEN), options=options))
