"""Sorts a launch's integers into those that are compiled in and those that are passed."""

import functools
from collections.abc import Iterable

from flagpool._kernels.spec import ArgRefs
from flagpool._problem.windows import Windows, ceil_div

INT32_LIMIT = 2**31
COMPILED_IN, PASSED = 0, 1  # as units; a larger one passes a value in whole vectors
NO_REFS = ArgRefs()
_ARGUMENTS = 32  # up to Triton 3.6, each length of argument list costs a run of the C compiler


def joined(*parts: ArgRefs) -> ArgRefs:
    return ArgRefs(sum((part.indices for part in parts), ()), sum((part.factors for part in parts), ()))


# Each new size of a call is lowered while the program waits. Equal references are one object, and quick to compare.
_shared = functools.lru_cache(maxsize=4096)(ArgRefs)


@functools.cache
def _passed(start: int, count: int) -> ArgRefs:
    return ArgRefs(tuple(range(start, start + count)), (PASSED,) * count)


@functools.cache
def _compiled_in(values: tuple[int, ...]) -> ArgRefs:
    return ArgRefs((-1,) * len(values), values)


class ScalarArgs:
    """Collects the run-time integers, and hands out the references through which the kernel finds them."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self._values: list[int] = []

    def __len__(self) -> int:
        return len(self._values)

    def arguments(self) -> tuple[int, ...]:
        return (*self._values, *[0] * (-len(self._values) % _ARGUMENTS))

    def refs(self, entries: Iterable[tuple[int, int]]) -> ArgRefs:
        """Each entry is a value and its unit. Units are how the compiler learns that an access is aligned."""
        indices, factors, values = [], [], self._values
        for value, unit in entries:
            indices.append(len(values) if unit else -1)
            factors.append(unit or value)
            if unit:
                assert value % unit == 0, "a vector that the strides do not allow"
                values.append(value // unit)
        return _shared(tuple(indices), tuple(factors))

    def passed(self, *values: int) -> ArgRefs:
        self._values += values
        return _passed(len(self._values) - len(values), len(values))

    def strides(self, strides: Iterable[int], units: Iterable[int]) -> ArgRefs:
        pairs = zip(strides, units, strict=True)
        return self.refs([(stride, unit if abs(stride) > 1 else COMPILED_IN) for stride, unit in pairs])

    def divisor(self, value: int | None) -> ArgRefs:
        """None stands for a divisor that the kernel has no use for."""
        return self.passed(*_division(value, self.wide)) if value else _compiled_in(_division(1, self.wide))

    def windows(self, w: Windows | None, varies: bool, irregular: bool, unit: int = PASSED) -> ArgRefs:
        """None stands for an untouched axis whose end no load can pass."""
        if w is None:
            return _compiled_in((INT32_LIMIT - 1, 1, 0, 1, *_division(1, self.wide)))
        pattern = PASSED if varies else COMPILED_IN
        scale = pattern if irregular or w.scale > 1 else COMPILED_IN  # an irregular scale is 1 only by chance
        division = [(number, scale) for number in _division(w.scale, self.wide)]
        return self.refs([(w.source, unit), (w.step, pattern), (w.first, pattern), (w.last, pattern), *division])


def _division(value: int, wide: bool) -> tuple[int, ...]:
    """A divisor, and the multiplier and shift that divide any 31-bit number by it."""
    if wide:
        return (value,)
    shift = 31 + (value - 1).bit_length()
    multiplier = ceil_div(1 << shift, value) - 2 * INT32_LIMIT  # the bits of a uint32, in an int32
    return value, multiplier, shift
