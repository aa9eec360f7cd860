"""All that crosses between Python and C++. The C++ declarations are written from these, when the library is built."""

import ctypes
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from enum import IntEnum
from typing import Any

import torch

from flagpool._ops.operators import OPERATORS, Form
from flagpool._problem import traced
from flagpool._problem.operands import ROLES

SLOTS = 4096  # calls that are remembered at once
SIGHTINGS = 8192  # sizes that went to stock, and are watched in case they recur
MOST_INPUTS, MOST_RESULTS, MOST_DIMS = 3, 2, 5
DTYPES = {  # with their names in C++. A dtype crosses as its place in this table
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.uint16: "UInt16",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
}


class Memory(IntEnum):
    """Where a kernel's pointer points. An input or a result adds its number."""

    NOWHERE = 0
    SCRATCH = 1
    INPUTS = 2
    RESULTS = INPUTS + MOST_INPUTS
    COUNT = RESULTS + MOST_RESULTS


class Recurrence(IntEnum):
    """When a size that has been left to stock gets a plan after all."""

    STREAK = 16  # sightings in a row,
    GAP = 256  # each within so many sightings of other sizes;
    CREDIT = 1024  # or so many in all. A call that nearly repays its planning needs no more than a streak
    MULTIPLIER = 0x2545F4914F6CDD1D  # of the hash


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Sighting = _struct("Sighting", tag=c_int64, at=c_int64, streak=c_int64, credit=c_int64)
Shared = _struct(
    "Shared",
    families=c_int64,  # the switch: a bit for each that is on
    keeps_layout=c_int64,
    is_watched=c_int64,  # Python has to see every call
    replays=c_int64 * SLOTS,
    sighted=c_int64,  # in all
    sightings=Sighting * SIGHTINGS,
    early_count=c_int64,
    early=c_int64 * SLOTS,  # the tags of the latest sizes that were planned before the library was loaded
)
Driver = _struct("Driver", launch=c_void_p, stream_of=c_void_p, is_capturing=c_void_p)
Site = _struct(  # where a front stands
    "Site",
    name=c_char_p,
    key=c_char_p,
    backend=c_char_p,  # the key of the tensors that flagpool takes
    origin=c_char_p,  # by which Python knows its own kernels in the dispatcher
    families=c_int64,  # the bits of the switch that it obeys
    dims=c_int64,  # that a pool reduces; 0 for any other operator
    beneath=c_void_p,  # from `kernel_at`, before Python's own kernel was registered
)
Pointer = _struct("Pointer", memory=c_int64, offset=c_int64)
Step = _struct(
    "Step",
    function=c_void_p,
    programs=c_int64,
    threads=c_int64,
    shared_bytes=c_int64,
    starts_early=c_int64,  # the kernel itself waits for the step before
    pointers=Pointer * len(ROLES),
    parameters=c_char_p,  # as the kernel takes them, with room for its pointers at the start
    parameter_bytes=c_int64,
    scalars=c_int64,  # among them, after the pointers
    scalar_bytes=c_int64,
)
Line = _struct("Line", **dict.fromkeys(traced.Line._fields, c_int64))
Plan = _struct(
    "Plan",
    slot=c_int64,
    scratch_bytes=c_int64,
    dims=c_int64,
    shape=c_int64 * MOST_DIMS,
    strides=c_int64 * MOST_DIMS,
    results=c_int64,  # with none, the call goes to the kernel beneath
    most_cells=c_int64,  # unless this is 0, so do new sizes of its kind, up to so many cells
    dtypes=c_int64 * MOST_RESULTS,
    step_count=c_int64,
    steps=POINTER(Step),
    line_count=c_int64,  # with any, it is a pattern: its sizes, offsets and scalars are the numbers of registers
    lines=POINTER(Line),
    register_count=c_int64,
    registers=POINTER(c_int64),
)

FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the parameters. `fronts.cpp` says what each does
    "attach": (None, POINTER(Shared), POINTER(Driver)),
    "kernel_at": (c_void_p, c_char_p, c_char_p),
    "front": (c_char_p, POINTER(Site)),
    "withdraw": (None, c_char_p, c_char_p),
    "missed": (c_int64, c_char_p),
    "remember": (None, POINTER(Plan), c_int64),
    "forget": (None, c_int64),
}

SHARED = Shared()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(SHARED))  # other threads may still pool while Python exits


def declarations() -> str:
    kinds = Form, Memory, Recurrence, traced.Operation
    lines = [f"enum class {kind.__name__} : int64_t {{{_members(kind)}}};" for kind in kinds]
    for struct in (Sighting, Shared, Driver, Site, Pointer, Step, Line, Plan):
        lines.append(f"struct {struct.__name__} {{{''.join(_declared(*field) + ';' for field in struct._fields_)}}};")
    for name, (result, *parameters) in FUNCTIONS.items():
        lines.append(f'extern "C" {_declared(name, result)}({", ".join(_declared("", each) for each in parameters)});')
    dtypes = ", ".join(f"at::ScalarType::{name}" for name in DTYPES.values())
    return " ".join([*lines, f"constexpr at::ScalarType kDtypes[] = {{{dtypes}}};"])


def operators() -> str:
    """ATen's that can have a front. A macro X takes the name of each, its struct in `at::_ops`, and its front."""
    fronts = {"mean.dim": "ServedMean"}
    for operator in OPERATORS:
        family, suffix = operator.family, "Backward" * operator.backward
        fronts[operator.name] = (
            f"Filter{suffix}" if family.reduction.filters else f"Max{suffix}" if family.has_offsets else "Leaf"
        )
        fronts |= {name: "Writing" for name in [operator.out_overload] if name}
        fronts |= dict.fromkeys(family.composites, "MaxComposite" if family.has_offsets else "MeanComposite")
    return " ".join(f'X("aten::{name}", {name.replace(".", "_")}, {front})' for name, front in fronts.items())


def _members(kind: Any) -> str:
    return ", ".join(f"{member.name} = {member.value}" for member in kind)


def _declared(name: str, kind: Any) -> str:
    plain = {None: "void", c_int64: "int64_t", c_void_p: "void*", c_char_p: "const char*"}
    if kind in plain or issubclass(kind, ctypes.Structure):
        return f"{plain.get(kind) or kind.__name__} {name}"
    return _declared(f"{name}[{kind._length_}]" if issubclass(kind, ctypes.Array) else f"*{name}", kind._type_)
