"""Converts between the offsets that flagpool saves and ATen's indices, with stock operators.

It serves where the kernels cannot: a higher derivative, a batched gradient, or a call that is handed back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flagpool._ops.contract import fixed_max, offsets_dtype
from flagpool._problem.windows import Windows


def to_indices(offsets: Tensor, spatial: Sequence[int], options: Sequence[Any]) -> Tensor:
    rest, stride = offsets.long(), 1
    indices = torch.zeros_like(rest)
    for dim, w in enumerate(reversed(fixed_max(spatial, *options).windows)):
        indices = indices + (_starts(w, dim, rest) + rest % w.offsets * w.offset_unit) * stride
        rest, stride = rest // w.offsets, stride * w.source
    return indices


def to_offsets(indices: Tensor, spatial: Sequence[int], options: Sequence[Any]) -> Tensor:
    """A stock kernel may name a cell outside a window that holds only -inf. The nearest one inside takes its place."""
    rest, stride = indices, 1
    offsets = torch.zeros_like(indices)
    for dim, w in enumerate(reversed(fixed_max(spatial, *options).windows)):
        offsets += ((rest % w.source - _starts(w, dim, rest)) // w.offset_unit).clamp(0, w.offsets - 1) * stride
        rest, stride = rest // w.source, stride * w.offsets
    return offsets.to(offsets_dtype(len(spatial), *options))


def _starts(w: Windows, dim: int, like: Tensor) -> Tensor:
    """Of the windows along a dimension, counted from the last."""
    return ((torch.arange(w.size, device=like.device) * w.step + w.first) // w.scale).view(-1, *[1] * dim)
