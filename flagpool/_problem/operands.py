"""The tensors that a kernel reads and writes."""

from typing import NamedTuple

VECTOR_BYTES = 16  # the widest load or store of one thread

# A kernel's pointers, in order. Winners say which cell of each window is its maximum. A max writes them beside dst and
# its backward reads them beside src; the passes of either hand them on. A pass raises the flag if winners disagree.
# So does the launch that looks at a filter's weights, if they do not factor.
ROLES = SRC, DST, SRC_WINNERS, DST_WINNERS, WEIGHTS, BIAS, FLAG = range(7)
ROLE_NAMES = ("src", "dst", "src_winners", "dst_winners", "weights", "bias", "flag")
FLAG_WORDS = 32  # of a filter's flag, which is raised if any of them is


class Type(NamedTuple):
    name: str  # Triton's
    size: int
    integers: range | None = None


FP16, BF16, FP32, FP64 = Type("fp16", 2), Type("bf16", 2), Type("fp32", 4), Type("fp64", 8)
U8, U16 = (Type(f"u{bits}", bits // 8, range(2**bits)) for bits in (8, 16))
I8, I16, I32, I64 = (Type(f"i{n}", n // 8, range(-(2 ** (n - 1)), 2 ** (n - 1))) for n in (8, 16, 32, 64))


def narrowest(largest: int) -> Type:
    """The type of the fewest bytes that hold a winner."""
    return next(kind for kind in (U8, U16, I32, I64) if kind.integers and largest <= kind.integers[-1])


class Operand(NamedTuple):
    type: Type
    aligned: bool = True  # its first element lies on a multiple of VECTOR_BYTES
    scratch: bool = False  # it lives only between two passes
    lasts: bool = False  # or until the last of them


def operands(**by_name: Operand | None) -> tuple[Operand | None, ...]:
    """By role."""
    return tuple([by_name.get(name) for name in ROLE_NAMES])
