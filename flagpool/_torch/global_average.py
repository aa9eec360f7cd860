"""Keeps an adaptive average to one cell on the pooling operators, where PyTorch would turn it into `mean`."""

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._ops.contract import FLOATS
from flagpool._ops.operators import Operator
from flagpool._problem.windows import suggests_channels_last
from flagpool._report import TALLIES


def adaptive_average(operator: Operator, image: Tensor, output_size: list[int], keep_layout: bool) -> Tensor | None:
    """The result, with the strides that PyTorch gives it and its gradient. None leaves the call to PyTorch.

    Subclasses are left alone, and with them the tensors of torch.compile and torch.export, which can fuse a mean.
    """
    dims = operator.dims
    if type(image) not in (Tensor, torch.nn.Parameter) or image.dtype not in FLOATS or image.layout != torch.strided:
        return None
    if len(output_size) != dims or min(output_size) < 1 or image.dim() - dims not in (1, 2) or not image.numel():
        return None
    pool = _internals.adaptive_averages[dims]
    if max(output_size) > 1 or image.dim() == dims + 1 or not suggests_channels_last(image.shape, image.stride()):
        return pool(image, output_size)

    batch, channels = image.shape[:2]
    if dims == 3 or keep_layout:
        pooled = pool(image, output_size)
    elif image.stride(2) == image.stride(3) * image.size(3) or 1 in image.shape[2:]:
        pooled = pool(image.flatten(2), (channels, 1))  # as an unbatched call, it has a contiguous gradient
    else:
        TALLIES[operator.name].handed_back["global pooling of sliced channels-last rows"] += 1
        return None
    return pooled.view(batch, *output_size, channels).movedim(-1, 1)
