"""Converts between the offsets that flagpool saves and ATen's indices, with stock operators.

It serves where the kernels cannot: a higher derivative, a batched gradient, or a call that is handed back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flagpool._ops.operators import Options
from flagpool._ops.pools import max_windows, offsets_dtype
from flagpool._problem.windows import Windows


def to_indices(offsets: Tensor, spatial: Sequence[int], options: Options) -> Tensor:
    """In place, because each int64 temporary would be eight times the offsets' size.

    An offset's digits are along the axes. Each quotient of it adds its lowest digit, and takes back the higher ones.
    """
    indices = torch.zeros_like(offsets, dtype=torch.int64)
    rest = offsets.int() if offsets.dtype == torch.uint16 else offsets  # which has no arithmetic
    stride, counted, values = 1, 0, 1
    for dim, w in enumerate(reversed(max_windows(spatial, options))):
        if values > torch.iinfo(rest.dtype).max:
            rest = torch.zeros_like(rest)
        elif values > 1:
            rest = rest // values
        indices.add_(rest, alpha=w.offset_unit * stride - counted).add_(_starts(w, dim, indices), alpha=stride)
        stride, counted, values = stride * w.source, w.offset_unit * stride * w.offsets, w.offsets
    return indices


def to_offsets(indices: Tensor, spatial: Sequence[int], options: Options) -> Tensor:
    """A stock kernel may name a cell outside a window that holds only -inf. The nearest one inside takes its place."""
    rest, stride = indices, 1
    offsets = torch.zeros_like(indices)
    for dim, w in enumerate(reversed(max_windows(spatial, options))):
        offsets += ((rest % w.source - _starts(w, dim, rest)) // w.offset_unit).clamp(0, w.offsets - 1) * stride
        rest, stride = rest // w.source, stride * w.offsets
    return offsets.to(offsets_dtype(len(spatial), options))


def _starts(w: Windows, dim: int, like: Tensor) -> Tensor:
    """Of the windows along a dimension, counted from the last."""
    return ((torch.arange(w.size, device=like.device) * w.step + w.first) // w.scale).view(-1, *[1] * dim)
