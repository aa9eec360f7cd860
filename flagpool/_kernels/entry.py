"""The one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tensors(NamedTuple):
    """By role."""

    src: tl.tensor
    dst: tl.tensor
    src_winners: tl.tensor
    dst_winners: tl.tensor
    flag: tl.tensor


@triton.jit(repr=lambda specialised: specialised.constants["SPEC"].name)
def kernel(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    used = scalars[: SPEC.scalars]  # each would lengthen the compile of every function that it is passed to
    SPEC.way.program(Tensors(src, dst, src_winners, dst_winners, flag), used, SPEC)
