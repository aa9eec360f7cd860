"""Runs the kernels' inline PTX in Triton's interpreter, which would otherwise take the plain Triton beside it."""

import contextlib
import ctypes
import dataclasses
import operator
import re
from unittest import mock

import numpy
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from flagpool._runtime import executable

_TYPES = {"f16": "f2", "f32": "f4", "s32": "i4", "u8": "u1", "u16": "u2", "u32": "u4", "b32": "u4", "b64": "u8"}
_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "neu": operator.ne,
    "nan": lambda a, b: numpy.isnan(a) | numpy.isnan(b),
}
_WITHOUT_EFFECT = ("pmevent", "prefetch", "griddepcontrol")


def _bits(values):
    return values.view(f"u{values.itemsize}").astype("u8")


def _typed(bits, name):
    dtype = numpy.dtype(name)
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


class _Registers(dict):
    """The bits in each register, for all threads. A literal, or a pair of halves in braces, reads as one too."""

    def __missing__(self, text):
        if text.startswith("{"):
            low, high = text.strip("{}").split(", ")
            return self[low] | self[high] << numpy.uint64(16)
        return numpy.array([int(text.replace("0f", "0x"), 0)], "u8")


def _results(opcode, sources, is_active):
    """Return the bits that one instruction writes to each of its destinations."""
    name, *modifiers = opcode.split(".")
    if opcode == "setp.eq.f16x2":
        halves = [[_typed(bits >> numpy.uint64(shift), "f2") for bits in sources] for shift in (0, 16)]
        return [left == right for left, right in halves]
    if name == "ld":
        pairs = zip(sources[0], is_active, strict=True)
        return [numpy.array([ctypes.c_uint8.from_address(int(at)).value if on else 0 for at, on in pairs], "u1")]
    a, b, c = (_typed(bits, _TYPES[modifiers[-1]]) for bits in (sources * 3)[:3])
    if name == "setp":
        outcome = _COMPARISONS[modifiers[0]](a, b)
        return [getattr(operator, f"{modifiers[1]}_")(outcome, sources[2] != 0) if len(sources) > 2 else outcome]
    computations = {
        "mov": lambda: a,
        "add": lambda: a + b,
        "fma": lambda: (a.astype("f8") * b + c).astype("f4"),
        "and": lambda: a & b,
        "shl": lambda: a << b,
        "mul": lambda: a.astype("i8") * b,
        "rcp": lambda: 1 / a,
        "cvt": lambda: a.astype(_TYPES[modifiers[0]]),
        "selp": lambda: numpy.where(c != 0, a, b),
        "prmt": lambda: sum(((a >> 8 * (c >> 4 * i & 7)) & 255) * (c >> 4 * i & 7 < 4) << 8 * i for i in range(4)),
    }
    return [computations[name]()]


def _run(code, registers, threads):
    for statement in re.sub(r"^\{|\}$|\.reg [^;]*;", "", code).split(";")[:-1]:
        guard, opcode, operands = re.fullmatch(r"\s*(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
        if opcode.startswith(_WITHOUT_EFFECT):
            continue
        destinations, *sources = re.findall(r"\{.*?\}|[^,\s\[\]]+", operands)
        is_active = registers[guard] != 0 if guard else numpy.ones(threads, bool)
        results = _results(opcode, [registers[source] for source in sources], is_active)
        for destination, result in zip(destinations.split("|"), results, strict=True):
            registers[destination] = numpy.where(is_active, _bits(result), registers.get(destination, numpy.uint64(0)))


def _inline_asm(code, constraints, args, dtype, is_pure, pack):
    """Stand in for `tl.inline_asm_elementwise`. An operand that is packed is always the only one."""
    tensors = [arg if isinstance(arg, tl.tensor) else tl.full([], arg, tl.int32) for arg in args or [0]]
    shape = numpy.broadcast_shapes(*[tuple(map(int, tensor.shape)) for tensor in tensors])
    inputs = [numpy.broadcast_to(tensor.handle.data, shape or (1,)).flatten() for tensor in tensors]
    if pack > 1:
        inputs = [inputs[0].view("u4")]
    constraints, registers = constraints.split(","), _Registers()
    outputs = sum(constraint.startswith("=") for constraint in constraints)
    for number, (constraint, values) in enumerate(zip(constraints[outputs:], inputs, strict=False), outputs):
        registers[f"${constraint if constraint.isdigit() else number}"] = registers[f"${number}"] = _bits(values)
    _run(code, registers, inputs[0].size)

    results = []
    for number, result_type in enumerate(dtype if isinstance(dtype, tuple) else [dtype]):
        bits = numpy.stack([registers[f"${number + i}"] for i in range(pack)], -1)
        kind = "f" if result_type.is_floating() else "i" if result_type.is_int_signed() else "u"
        data = _typed(bits, f"{kind}{result_type.primitive_bitwidth // 8}").reshape(shape or (1,))
        block_type = tl.block_type(result_type, list(shape)) if shape else result_type
        results.append(tl.tensor(TensorHandle(data, result_type), block_type))
    return tuple(results) if isinstance(dtype, tuple) else results[0]


@contextlib.contextmanager
def emulating_ptx():
    """Interpret the block's kernels as they are compiled for NVIDIA. Yield the set of PTX snippets that have run."""
    interpret, snippets = executable.interpret, set()

    def as_for_nvidia(kernel, *args):
        interpret(kernel._replace(spec=dataclasses.replace(kernel.spec, ptx=True)), *args)

    def noting(code, *args):
        snippets.add(str(getattr(code, "value", code)))
        return _inline_asm(str(getattr(code, "value", code)), *args)

    with (
        mock.patch.object(executable, "interpret", as_for_nvidia),
        mock.patch.object(tl, "inline_asm_elementwise", noting),
    ):
        yield snippets
