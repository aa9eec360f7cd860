"""The pooling calls of `workloads.json`, most of them from public models. They are model-labelled."""

import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    kind: str
    op: str
    shape: list
    kwargs: dict
    layout: str | dict
    dtype: str
    source: str

    @property
    def dims(self):
        return int(self.op[-2])

    @property
    def is_max(self):
        return "max" in self.op

    @property
    def group(self):
        """The row of the summary that it counts towards."""
        if self.is_max:
            return "max and adaptive max"
        if self.dims < 3:
            return "1D and 2D averages"
        return f"3D averages, {self.kind}" if self.kind in ("wide", "global") else "3D averages"

    def input(self, device="cuda"):
        dtype = getattr(torch, self.dtype)
        return torch.empty_permuted(
            self.shape, memory_order(self.layout, len(self.shape)), dtype=dtype, device=device
        ).normal_()

    def pool(self, x):
        return getattr(F, self.op)(x, **self.kwargs)

    def bytes_moved(self):
        """Input plus output, plus the indices of a max pool. The backward moves the same."""
        outputs = self.pool(self.input("meta").float()).numel()
        itemsize = getattr(torch, self.dtype).itemsize
        return math.prod(self.shape) * itemsize + outputs * (itemsize + 8 * self.is_max)


def memory_order(layout, rank):
    """Dimensions from outermost to innermost. `{"permute": p}` is a contiguous tensor permuted by p."""
    if layout == "contiguous":
        return list(range(rank))
    if layout == "channels_last":
        return [0, *range(2, rank), 1]
    return sorted(range(rank), key=layout["permute"].__getitem__)


def load(level="comprehensive", dtypes=()):
    """`comprehensive` adds a channels-last twin of each contiguous 2D or 3D workload with 16 channels or more."""
    workloads = []
    for row in json.loads(Path(__file__).with_name("workloads.json").read_text()):
        workload = Workload(**row)
        workloads.append(workload)
        is_batch = workload.dims > 1 and len(workload.shape) == workload.dims + 2
        if level == "comprehensive" and workload.layout == "contiguous" and is_batch and workload.shape[1] >= 16:
            workloads.append(replace(workload, name=workload.name + "+cl", layout="channels_last"))
    if dtypes:
        return [replace(w, name=f"{w.name}-{dtype}", dtype=dtype) for w in workloads for dtype in dtypes]
    return workloads


def scan_shapes(count=200):
    """Volumes whose size changes from call to call, as scans' do."""
    rng = random.Random(0)
    return [(1, 8, rng.randint(16, 96), rng.randint(32, 192), rng.randint(32, 192)) for _ in range(count)]
