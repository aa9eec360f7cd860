"""The few operations that are spelled out for NVIDIA GPUs, each beside the plain Triton that it stands for.

Left to itself, LLVM packs neighbouring comparisons into 16-bit vectors and bit masks. That is slower, and ptxas 12.8
assembles some of it wrongly: `add.s16x2` can lose its constant. LLVM leaves inline assembly alone.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function


@device_function
def opaque(integers: tl.tensor, PTX: tl.constexpr, UNIT: tl.constexpr = 1) -> tl.tensor:
    """The same integers, which LLVM can no longer narrow or take apart. It costs no instruction."""
    if PTX and integers.dtype == tl.int32:
        integers = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [integers], tl.int32, True, 1)
    elif PTX:
        integers = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [integers], tl.int64, True, 1)
    if UNIT > 1:  # on the result of a call, the hint would be lost
        integers = tl.multiple_of(integers, UNIT)
    return integers


@device_function
def product(position: tl.tensor, stride: tl.tensor, UNIT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Of a position and a stride that is a multiple of UNIT.

    LLVM would pull the constants out of both, and make `(x * s << k) + c`. Given three of those with one x and one c,
    ptxas 12.8 to 13.4 can shift them all by the same k.
    """
    if PTX:
        position, stride = opaque(position, PTX), opaque(stride, PTX, UNIT)
    return position * stride


@device_function
def fence(PTX: tl.constexpr) -> None:
    """The loads before it are all in flight at once.

    To save registers, ptxas likes to put each load beside its use, and a thread then waits for memory up to twenty
    times in a row. It moves nothing across this instruction, which signals an empty set of profiler events.
    """
    if PTX:
        tl.inline_asm_elementwise("pmevent.mask 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@device_function
def larger_value(best: tl.tensor, later: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Unlike `maximum`, it keeps the first of two zeros."""
    if PTX and best.dtype == tl.float32:
        CODE: tl.constexpr = (
            "{.reg .pred p; setp.gt.f32 p, $2, $1; setp.nan.or.f32 p, $2, $2, p; selp.f32 $0, $2, $1, p;}"
        )
        best = tl.inline_asm_elementwise(CODE, "=f,f,f", [best, later], tl.float32, True, 1)
    else:
        best = tl.where((later > best) | (later != later), later, best)
    return best


@device_function
def larger_cell(
    best: tl.tensor, winner: tl.tensor, later: tl.tensor, its_winner: tl.tensor, end: tl.tensor, PTX: tl.constexpr
) -> tl.tuple:
    """The same with winners. The later cell also wins if `end` is negative."""
    if PTX and best.dtype == tl.float32 and winner.dtype == tl.int32:
        CODE: tl.constexpr = """{.reg .pred p;
            setp.lt.s32 p, $6, 0; setp.gt.or.f32 p, $4, $2, p; setp.nan.or.f32 p, $4, $4, p;
            selp.f32 $0, $4, $2, p; selp.b32 $1, $5, $3, p;}"""
        operands = [best, winner, later, its_winner, end]
        best, winner = tl.inline_asm_elementwise(CODE, "=&f,=r,f,r,f,r,r", operands, (tl.float32, tl.int32), True, 1)
    else:
        wins = (later > best) | (later != later) | (end < 0)
        best, winner = tl.where(wins, later, best), tl.where(wins, its_winner, winner)
    return best, winner


@device_function
def added_if(
    total: tl.tensor, term: tl.tensor, left: tl.tensor, right: tl.tensor, EQUAL: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Adds a term where two integers are EQUAL, or else where the left of two unsigned ones is less."""
    if PTX and total.dtype == tl.float32 and left.dtype.primitive_bitwidth == 32:
        TEST: tl.constexpr = "setp.eq.b32" if EQUAL else "setp.lt.u32"
        CODE: tl.constexpr = "{.reg .pred p; " + TEST + " p, $3, $4; @p add.rn.f32 $0, $0, $2;}"
        total = tl.inline_asm_elementwise(CODE, "=f,0,f,r,r", [total, term, left, right], tl.float32, True, 1)
    else:
        total = tl.where(left == right if EQUAL else left < right, total + term, total)
    return total


@device_function
def reciprocal(count: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`1 / x` spends six more instructions on huge and tiny floats, and a count is neither."""
    if PTX and count.dtype == tl.float32:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [count], tl.float32, True, 1)
    else:
        result = 1 / count
    return result
