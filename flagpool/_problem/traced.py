"""Integers that write down what is done with them, so that it can be done again with others, and far more quickly.

A plan takes many thousands of Python's steps to make, and only a few hundred of them depend on the sizes. A tape has
those. Each comparison goes on it with its outcome, so it holds for just the numbers that take the same branches. A
number that is hashed or used as an index is pinned to its value. Anything else that looks at one raises TypeError.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple


class Operation(IntEnum):
    """`native/tapes.h` has them too. A comparison that comes out false stops the tape."""

    ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, SHIFT, BITS, GCD, GREATER_OF, LESSER_OF = range(10)
    EQUAL, UNEQUAL, LESS, NOT_LESS = range(10, 14)


_FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.MODULO: operator.mod,
    Operation.SHIFT: operator.lshift,
    Operation.BITS: lambda number, _: number.bit_length(),
    Operation.GCD: math.gcd,
    Operation.GREATER_OF: max,
    Operation.LESSER_OF: min,
    Operation.EQUAL: operator.eq,
    Operation.UNEQUAL: operator.ne,
    Operation.LESS: operator.lt,
    Operation.NOT_LESS: operator.ge,
}


class Line(NamedTuple):
    operation: Operation
    left: int  # these three are registers
    right: int
    result: int


class Tape:
    def __init__(self) -> None:
        self.registers: list[int] = []  # the numbers that were given, then constants and results as they came
        self.lines: list[Line] = []
        self._known: dict[Any, int] = {}  # the register of each constant and each line, so that none is there twice
        self._writer: int | None = None

    @contextmanager
    def writing(self, numbers: Sequence[int]) -> Iterator[list[Any]]:
        """Gives them back traced."""
        self.registers, self._writer = list(map(int, numbers)), threading.get_ident()
        try:
            yield [Traced(self, register) for register in range(len(numbers))]
        finally:
            self._known, self._writer = {}, None

    def play(self, numbers: Sequence[int]) -> list[int] | None:
        """The registers, unless these numbers take another branch."""
        registers = [*numbers, *self.registers[len(numbers) :]]
        for operation, left, right, result in self.lines:
            registers[result] = value = _FUNCTIONS[operation](registers[left], registers[right])
            if value is False:
                return None
        return registers

    def register(self, number: "int | Traced") -> int:
        return number.register if isinstance(number, Traced) else self._holding(operator.index(number), number)

    def written(self, operation: Operation, left: Any, right: Any) -> "Traced":
        places = self.register(left), self.register(right)
        is_new, value = (operation, *places) not in self._known, self._value(operation, *places)
        result = self._holding((operation, *places), value)
        self.lines += [Line(operation, *places, result)] * is_new
        return Traced(self, result)

    def branch(self, test: Operation, otherwise: Operation, left: Any, right: Any) -> bool:
        outcome = bool(self._value(test, self.register(left), self.register(right)))
        self.written(test if outcome else otherwise, left, right)
        return outcome

    def _value(self, operation: Operation, left: int, right: int) -> int:
        return _FUNCTIONS[operation](self.registers[left], self.registers[right])

    def _holding(self, key: Any, value: int) -> int:
        if key not in self._known:
            self._known[key] = len(self.registers)
            self.registers.append(int(value))
        return self._known[key]


def _methods(operation: Operation, neutral: int | None = None) -> tuple[Any, Any]:
    """For an operator with the traced number on its left, and on its right."""

    def method(self: "Traced", other: Any, is_reflected: bool = False) -> Any:
        if not isinstance(other, Traced | int):
            return NotImplemented
        if is_reflected and operation not in (Operation.ADD, Operation.MULTIPLY):
            return self.tape.written(operation, other, self)
        return self if isinstance(other, int) and other == neutral else self.tape.written(operation, self, other)

    return method, functools.partialmethod(method, is_reflected=True)


class Traced:
    def __init__(self, tape: Tape, register: int) -> None:
        self.tape, self.register = tape, register

    __add__, __radd__ = _methods(Operation.ADD, 0)
    __sub__, __rsub__ = _methods(Operation.SUBTRACT, 0)
    __mul__, __rmul__ = _methods(Operation.MULTIPLY, 1)
    __floordiv__, __rfloordiv__ = _methods(Operation.DIVIDE, 1)
    __mod__, __rmod__ = _methods(Operation.MODULO)
    __lshift__, __rlshift__ = _methods(Operation.SHIFT)

    def __neg__(self) -> "Traced":
        return self.tape.written(Operation.SUBTRACT, 0, self)

    def __abs__(self) -> "Traced":
        return self.tape.written(Operation.GREATER_OF, self, -self)

    def bit_length(self) -> "Traced":
        return self.tape.written(Operation.BITS, self, 0)

    def __eq__(self, other: object) -> bool:
        """Outside its own trace it equals nothing, so that a cache which has kept it never gives it out."""
        is_live = all(it.tape._writer == threading.get_ident() for it in (self, other) if isinstance(it, Traced))
        return is_live and other is not None and self.tape.branch(Operation.EQUAL, Operation.UNEQUAL, self, other)

    def __lt__(self, other: Any) -> bool:
        return self.tape.branch(Operation.LESS, Operation.NOT_LESS, self, other)

    def __gt__(self, other: Any) -> bool:
        return self.tape.branch(Operation.LESS, Operation.NOT_LESS, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.tape.written(Operation.EQUAL, self, value := self.tape.registers[self.register])
        return value

    def __hash__(self) -> int:
        return hash(operator.index(self))


def _without_branches(function: Callable[..., int], operation: Operation) -> Callable[..., int]:
    def either(*numbers: Any) -> int:
        for number in numbers:
            if type(number) is Traced:
                return functools.reduce(functools.partial(number.tape.written, operation), numbers)
        return function(*numbers)

    return either


# Where `max` and `min` would tie a tape to one order of the sizes, and `math.gcd` to the very sizes.
greatest, least = _without_branches(max, Operation.GREATER_OF), _without_branches(min, Operation.LESSER_OF)
gcd = _without_branches(math.gcd, Operation.GCD)
