"""Windows along one axis, and the strides of PyTorch's memory formats. Plain integers only."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Windows(NamedTuple):
    """`size` windows over `source` cells.

    Window p is every `dilation`-th cell of [(p*step + first) // scale, (p*step + last) // scale),
    less the cells outside the source. Fixed windows, adaptive windows and the transposes of both
    all have this form.
    """

    size: int
    source: int
    step: int
    first: int
    last: int
    scale: int = 1
    dilation: int = 1

    def cells(self, position: int) -> range:
        """One window, with the cells that hang over the source."""
        start, stop = position * self.step + self.first, position * self.step + self.last
        return range(start // self.scale, stop // self.scale, self.dilation)

    def count(self, position: int) -> int:
        """The cells of an undilated window that lie inside the source."""
        cells = self.cells(position)
        return min(cells.stop, self.source) - max(cells.start, 0)

    def transposed(self) -> "Windows":
        """For each source cell, the windows that span it, whether or not dilation skips it."""
        shift = self.scale + self.step - 1
        return Windows(self.source, self.size, self.scale, shift - self.last, shift - self.first, self.step)

    def extent(self, block: int = 1) -> int:
        """The most source cells that are spanned by a block of windows that starts on a multiple of `block`."""
        stride = math.gcd(block * self.step, self.scale)
        latest = self.first + (self.scale - 1 - self.first) // stride * stride  # the start that rounds down most
        return min((latest + (block - 1) * self.step + self.last - self.first) // self.scale, self.source)

    @property
    def taps(self) -> int:
        """No window has more cells inside the source than this."""
        return ceil_div(self.extent(), self.dilation)

    @property
    def overlap(self) -> bool:
        """Whether the windows share cells, or are the transpose of windows that do."""
        return self.size > 1 and self.source > 1 and self.last - self.first > max(self.step, self.scale)

    @property
    def slides(self) -> bool:
        """Whether the windows overlap and move one cell at a time."""
        return self.overlap and self.step == self.scale == self.dilation == 1

    @property
    def covers_most(self) -> bool:
        """Whether the axis is short, and its sliding windows are more than half as long, as in a classifier head."""
        return self.slides and self.size <= 16 and 2 * (self.last - self.first) > max(self.size, self.source, 8)

    @property
    def rereads(self) -> float:
        """How many of the forward's windows hold a cell."""
        times = (self.last - self.first) / max(self.step, self.scale) / self.dilation
        return max(min(times, self.size, self.source), 1)

    @property
    def growth(self) -> float:
        return self.size / self.source

    @property
    def is_untouched(self) -> bool:
        return self == untouched(self.size)

    @property
    def is_whole(self) -> bool:
        return self == whole(self.source)


def untouched(size: int) -> Windows:
    return Windows(size, size, 1, 0, 1)


def whole(source: int) -> Windows:
    """One window over everything."""
    return Windows(1, source, source, 0, source)


def fixed(source: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Windows:
    """The windows of `avg_pool` and `max_pool`. Their `size` is below 1 if none fits."""
    extent = dilation * (kernel - 1) + 1
    size = (source + 2 * padding - extent + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (size - 1) * stride >= source + padding:
        size -= 1
    step = extent if size == 1 else stride  # a lone window's stride means nothing, and may be huge
    return Windows(size, source, step, -padding, extent - padding, 1, dilation if kernel > 1 else 1)


def adaptive(source: int, size: int) -> Windows:
    """Window p is [floor(p * source / size), ceil((p + 1) * source / size))."""
    common = math.gcd(source, size)
    step, scale = source // common, size // common
    return Windows(size, source, step, 0, step + scale - 1, scale)


def with_padding(windows: Windows) -> Windows:
    """The same fixed windows, over a source that includes its padding."""
    padding = -windows.first
    return windows._replace(source=windows.source + 2 * padding, first=0, last=windows.last + padding)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def dense_strides(shape: Sequence[int], channels: int | None = None) -> tuple[int, ...]:
    """Contiguous strides, or with dimension `channels` moved innermost."""
    strides, stride = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (dim != channels, -dim)):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(strides)


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """ATen's `suggest_memory_format`, for a 4D or 5D tensor. Slices of a channels-last tensor count."""
    if strides[1] == 0:
        return False
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        ambiguous = dim == 0 and least == strides[1]  # N x 1 x 1 x 1 is contiguous by convention
        if shape[dim] == 0 or strides[dim] < least or ambiguous:
            return False
        least = strides[dim] * shape[dim]
    return True
