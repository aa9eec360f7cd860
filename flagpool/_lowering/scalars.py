"""Sorts a launch's integers into those that are compiled in and those that are passed."""

from array import array
from collections.abc import Iterable

from flagpool._kernels.spec import ArgRefs
from flagpool._problem.windows import Windows, ceil_div, untouched

_INT16_LIMIT, INT32_LIMIT = 2**15, 2**31
COMPILED_IN, PASSED = 0, 1  # as units; a larger one passes a value in whole vectors


class ScalarArgs:
    """Collects the run-time integers, and hands out the slots through which the kernel finds them."""

    def __init__(self, wide: bool, few: bool) -> None:
        self.wide, self._few = wide, few
        self._values: list[int] = []

    @property
    def are_short(self) -> bool:
        """Whether they go four to an argument."""
        return self._few and not self.wide and all(abs(value) < _INT16_LIMIT for value in self._values)

    def arguments(self) -> tuple[int, ...]:
        # Triton builds a launcher in C for each length of argument list, so keep to a few lengths.
        values = self._values + [0] * (-len(self._values) % (16 if self.are_short else 8))
        return tuple(array("Q", array("h", values).tobytes()) if self.are_short else values)

    def slots(self, entries: Iterable[tuple[int, int]]) -> ArgRefs:
        """Each entry is a value and its unit. Units are how the compiler learns that an access is aligned."""
        indices, factors = [], []
        for value, unit in entries:
            indices.append(len(self._values) if unit else -1)
            factors.append(unit or value)
            if unit:
                assert value % unit == 0, "the planner chose a vector that the strides do not allow"
                self._values.append(value // unit)
        return ArgRefs(tuple(indices), tuple(factors))

    def strides(self, strides: Iterable[int], units: Iterable[int]) -> ArgRefs:
        pairs = zip(strides, units, strict=True)
        return self.slots((stride, unit if stride > 1 else COMPILED_IN) for stride, unit in pairs)

    def divisor(self, value: int | None) -> ArgRefs:
        """None stands for a divisor that the kernel has no use for."""
        return self.slots((number, PASSED if value else COMPILED_IN) for number in self._division(value or 1))

    def windows(self, windows: Windows | None, varies: bool, irregular: bool, unit: int = PASSED) -> ArgRefs:
        """None stands for an untouched axis whose end no load can pass."""
        w = windows or untouched(INT32_LIMIT - 1)
        pattern = PASSED if varies and windows else COMPILED_IN
        scale = pattern if w.scale > 1 or irregular else COMPILED_IN  # an irregular scale is 1 only by chance
        return self.slots(
            [
                (w.source, unit if windows else COMPILED_IN),
                *((number, pattern) for number in (w.step, w.first, w.last)),
                *((number, scale) for number in self._division(w.scale)),
            ]
        )

    def _division(self, value: int) -> tuple[int, ...]:
        """A divisor, and where they pay, the multiplier and shift that divide any 31-bit number by it."""
        if self.wide or self._few:
            return (value,)
        shift = 31 + (value - 1).bit_length()
        multiplier = ceil_div(1 << shift, value) - 2 * INT32_LIMIT  # the bits of a uint32, in an int32
        return value, multiplier, shift
