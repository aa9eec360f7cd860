"""The one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from flagpool._kernels.ptx import wait_for_the_launch_before


class Tensors(NamedTuple):
    """By role."""

    src: tl.tensor
    dst: tl.tensor
    src_winners: tl.tensor
    dst_winners: tl.tensor
    weights: tl.tensor
    bias: tl.tensor
    flag: tl.tensor


@triton.jit(repr=lambda specialised: specialised.constants["SPEC"].name)
def kernel(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    used = scalars[: SPEC.scalars]  # each would lengthen the compile of every function that it is passed to
    tensors = Tensors(src, dst, src_winners, dst_winners, weights, bias, flag)
    if SPEC.starts_early and SPEC.ptx:
        wait_for_the_launch_before()
    if SPEC.flag.words == 0:
        SPEC.way.program(tensors, used, SPEC)
    else:
        raised = tl.load(flag) if SPEC.flag.words == 1 else tl.max(tl.load(flag + tl.arange(0, SPEC.flag.words)))
        if (raised != 0) == SPEC.flag.needs_it_raised:
            SPEC.way.program(tensors, used, SPEC)
