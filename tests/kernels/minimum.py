"""A reduction that flagpool does not have. This file and one line of `test_new_reduction.py` are all that it takes."""

import triton.language as tl

from flagpool._kernels.indexing import device_function
from flagpool._kernels.reductions.code import Code


@device_function
def _smaller(left, right):
    return tl.minimum(left, right)


MINIMUM = Code(combine=_smaller, combine_along=tl.min)
