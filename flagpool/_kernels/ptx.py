"""Spells out a few operations in PTX for NVIDIA GPUs, each beside the plain Triton that it stands for.

Left to itself, LLVM packs neighbouring comparisons into 16-bit vectors and bit masks. That is slower, and ptxas 12.8
assembles some of it wrongly: `add.s16x2` can lose its constant. LLVM leaves inline assembly alone.

Comparisons and selections share one unit, which takes two cycles for each. So a value is selected by adding -0 to it.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function


@device_function
def opaque(numbers: tl.tensor, PTX: tl.constexpr, UNIT: tl.constexpr = 1) -> tl.tensor:
    """Return the same numbers, which LLVM can no longer narrow, take apart or pack. It costs no instruction."""
    if PTX and numbers.dtype.primitive_bitwidth == 32:
        numbers = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], numbers.dtype, True, 1)
    elif PTX:
        numbers = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [numbers], numbers.dtype, True, 1)
    if UNIT > 1:  # on the result of a call, the hint would be lost
        numbers = tl.multiple_of(numbers, UNIT)
    return numbers


@device_function
def product(output_index: tl.tensor, stride: tl.tensor, UNIT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Return an index times a stride, which is a multiple of UNIT.

    LLVM would pull the constants out of both, and make `(x * s << k) + c`. Given three of those with one x and one c,
    ptxas 12.8 to 13.4 can shift them all by the same k.
    """
    if PTX:
        output_index, stride = opaque(output_index, PTX), opaque(stride, PTX, UNIT)
    return output_index * stride


@device_function
def wide_product(stride: tl.tensor, ELEMENTS: tl.constexpr, UNIT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Return `stride * ELEMENTS` in 64 bits, spelled so that ptxas adds it to a pointer in one instruction."""
    if PTX and stride.dtype == tl.int32:
        step = tl.inline_asm_elementwise("mul.wide.s32 $0, $1, $2;", "=l,r,n", [stride, ELEMENTS], tl.int64, True, 1)
        step = tl.multiple_of(step, [UNIT])
    else:
        step = stride.to(tl.int64) * ELEMENTS
    return step


@device_function
def lone_integer(pointer: tl.tensor, mask: tl.tensor, OTHER: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Load one integer. A byte goes straight into a whole register, which saves the two instructions to widen it."""
    if PTX and pointer.dtype.element_ty == tl.uint8:
        CODE: tl.constexpr = "mov.b32 $0, $3; @$2 ld.global.u8 $0, [$1];"
        number = tl.inline_asm_elementwise(CODE, "=&r,l,b,r", [pointer, mask, OTHER], tl.int32, False, 1)
    else:
        number = tl.load(pointer, mask=mask, other=OTHER)
    return number


@device_function
def unpacked(numbers: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return the bytes of a vector as int32, at one instruction each, where LLVM can take three."""
    if PTX and numbers.dtype == tl.uint8:
        CODE: tl.constexpr = """prmt.b32 $0, $4, 0, 0x4440; prmt.b32 $1, $4, 0, 0x4441;
            prmt.b32 $2, $4, 0, 0x4442; prmt.b32 $3, $4, 0, 0x4443;"""
        numbers = tl.inline_asm_elementwise(CODE, "=&r,=&r,=&r,=&r,r", [numbers], tl.int32, True, 4)
    return numbers


@device_function
def widened_in_pairs(elements: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return a vector of bfloat16 as float32, at one instruction for each element, where LLVM takes three for two."""
    if PTX and elements.dtype == tl.bfloat16:
        CODE: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        elements = tl.inline_asm_elementwise(CODE, "=&r,=r,r", [elements], tl.float32, True, 2)
    return elements


@device_function
def widened_in_place(elements: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return halves as float32. If Triton saw the conversion, it would move the store's packing in front of it."""
    if PTX and elements.dtype == tl.float16:
        elements = tl.inline_asm_elementwise("cvt.f32.f16 $0, $1;", "=f,h", [elements], tl.float32, True, 1)
    elif PTX and elements.dtype == tl.bfloat16:
        elements = tl.inline_asm_elementwise("mov.b32 $0, {0, $1};", "=r,h", [elements], tl.float32, True, 1)
    return elements


@device_function
def fence(PTX: tl.constexpr) -> None:
    """Keep all the loads before this point in flight at once.

    To save registers, ptxas likes to put each load beside its use, and a thread then waits for memory up to twenty
    times in a row. It moves nothing across this instruction, which signals an empty set of profiler events.
    """
    if PTX:
        tl.inline_asm_elementwise("pmevent.mask 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@device_function
def wait_for_the_launch_before() -> None:
    """Wait until the previous launch has ended and its stores are visible, as a programmatic dependent launch must.

    No launch signals its dependents any earlier, which would cost 0.5 ns a program.
    """
    tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@device_function
def into_the_cache(pointers: tl.tensor, PTX: tl.constexpr) -> None:
    """Prefetch into the L2 cache. Nothing waits for that, and no address makes it fault."""
    if PTX:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@device_function
def larger_value(best: tl.tensor, later: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return the larger value, or the later NaN. Unlike `tl.maximum`, this keeps the first of two zeros."""
    if PTX and best.dtype == tl.float32:
        CODE: tl.constexpr = """{.reg .pred p;
            setp.gt.f32 p, $2, $1; setp.nan.or.f32 p, $2, $2, p; @p add.rn.f32 $0, $2, 0f80000000;}"""
        best = tl.inline_asm_elementwise(CODE, "=f,0,f", [best, later], tl.float32, True, 1)
    else:
        best = tl.where((later > best) | (later != later), later, best)
    return best


@device_function
def larger_element(
    best: tl.tensor, argmax: tl.tensor, later: tl.tensor, other_argmax: tl.tensor, end: tl.tensor, PTX: tl.constexpr
) -> tl.tuple:
    """Return the larger value and its argmax. The later one also wins if it is NaN, or if `end` is negative."""
    if PTX and best.dtype == tl.float32 and argmax.dtype == tl.int32:
        CODE: tl.constexpr = """{.reg .pred p;
            setp.lt.s32 p, $6, 0; setp.gt.or.f32 p, $4, $2, p; setp.nan.or.f32 p, $4, $4, p;
            @p add.rn.f32 $0, $4, 0f80000000; selp.b32 $1, $5, $3, p;}"""
        operands = [best, argmax, later, other_argmax, end]
        best, argmax = tl.inline_asm_elementwise(CODE, "=f,=r,0,r,f,r,r", operands, (tl.float32, tl.int32), True, 1)
    else:
        wins = (later > best) | (later != later) | (end < 0)
        best, argmax = tl.where(wins, later, best), tl.where(wins, other_argmax, argmax)
    return best, argmax


@device_function
def larger_by_rank(
    best: tl.tensor, rank: tl.tensor, other: tl.tensor, other_rank: tl.tensor, PTX: tl.constexpr
) -> tl.tuple:
    """Return the larger of two values that are not NaN, and its rank. If they are equal, the lesser rank wins."""
    if PTX and best.dtype == tl.float32 and rank.dtype == tl.int32:
        CODE: tl.constexpr = """{.reg .pred p;
            setp.lt.s32 p, $5, $3; setp.eq.and.f32 p, $4, $2, p; setp.gt.or.f32 p, $4, $2, p;
            @p add.rn.f32 $0, $4, 0f80000000; selp.b32 $1, $5, $3, p;}"""
        operands = [best, rank, other, other_rank]
        best, rank = tl.inline_asm_elementwise(CODE, "=f,=r,0,r,f,r", operands, (tl.float32, tl.int32), True, 1)
    else:
        wins = (other > best) | ((other == best) & (other_rank < rank))
        best, rank = tl.where(wins, other, best), tl.where(wins, other_rank, rank)
    return best, rank


@device_function
def unless_zero(number: tl.tensor, value: tl.tensor, ELSE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Return `number`, or ELSE where `value` is zero."""
    if PTX and value.dtype == tl.float32 and number.dtype == tl.int32:
        CODE: tl.constexpr = "{.reg .pred p; setp.neu.f32 p, $2, 0f00000000; selp.b32 $0, $1, $3, p;}"
        number = tl.inline_asm_elementwise(CODE, "=r,r,f,r", [number, value, ELSE], tl.int32, True, 1)
    else:
        number = tl.where(value != 0, number, ELSE)
    return number


@device_function
def added_if(
    total: tl.tensor, term: tl.tensor, left: tl.tensor, right: tl.tensor, EQUAL: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Return `total`, plus `term` where `left == right` if EQUAL, or else where `left < right` unsigned."""
    if PTX and total.dtype == tl.float32 and left.dtype.primitive_bitwidth == 32:
        TEST: tl.constexpr = "setp.eq.b32" if EQUAL else "setp.lt.u32"
        CODE: tl.constexpr = "{.reg .pred p; " + TEST + " p, $3, $4; @p add.rn.f32 $0, $0, $2;}"
        total = tl.inline_asm_elementwise(CODE, "=f,0,f,r,r", [total, term, left, right], tl.float32, True, 1)
    else:
        total = tl.where(left == right if EQUAL else left < right, total + term, total)
    return total


@device_function
def fma_if(left: tl.tensor, right: tl.tensor, total: tl.tensor, mask: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return `total`, plus `left * right` where the mask is true. Given a selection, ptxas may not predicate that."""
    if PTX and total.dtype == tl.float32:
        CODE: tl.constexpr = "@$4 fma.rn.f32 $0, $2, $3, $0;"
        total = tl.inline_asm_elementwise(CODE, "=f,0,f,f,b", [total, left, right, mask], tl.float32, True, 1)
    else:
        total = tl.where(mask, tl.fma(left, right, total), total)
    return total


@device_function
def added_to_either(
    total: tl.tensor,
    other: tl.tensor,
    term: tl.tensor,
    byte: tl.tensor,
    number: tl.tensor,
    other_number: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Return two totals, with `term` added to each whose number equals `byte`.

    Numbers of 15 bits can be compared as halves, so one instruction makes both comparisons.
    """
    if PTX and term.dtype == tl.float32 and byte.dtype == tl.int32:
        CODE: tl.constexpr = """{.reg .pred p, q; .reg .b16 a, b, c; .reg .b32 left, right;
            cvt.u16.u32 a, $5; cvt.u16.u32 b, $6; cvt.u16.u32 c, $7; mov.b32 left, {a, a}; mov.b32 right, {b, c};
            setp.eq.f16x2 p|q, left, right; @p add.rn.f32 $0, $0, $4; @q add.rn.f32 $1, $1, $4;}"""
        operands = [total, other, term, byte, number, other_number]
        total, other = tl.inline_asm_elementwise(
            CODE, "=&f,=&f,0,1,f,r,r,r", operands, (tl.float32, tl.float32), True, 1
        )
    else:
        total, other = (
            tl.where(byte == number, total + term, total),
            tl.where(byte == other_number, other + term, other),
        )
    return [total, other]


@device_function
def reciprocal(count: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return `1 / count`, without the six instructions that a division spends on huge and tiny floats."""
    if PTX and count.dtype == tl.float32:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [count], tl.float32, True, 1)
    else:
        result = 1 / count
    return result
