"""The pooling calls that are timed. Those of the JSON files are model-labelled."""

import contextlib
import json
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmark import filters, sweep
from benchmark.sweep import memory_order
from flagpool._ops.calls import Call, Declined
from flagpool._ops.contract import backward_of, describe
from flagpool._ops.operators import FAMILY_OF, Form, Operator, Options
from flagpool._torch.stock import outline

HELD_OUT_SEED = 20270103  # the planner is tuned on other seeds; after tuning on this one, change it
_FILES = {"listed": "workloads.json", "field": "field.json", "hard": "hard.json"}


@dataclass(frozen=True, eq=False)
class Workload:
    op: str
    shape: list
    kwargs: dict
    layout: str | dict = "contiguous"
    dtype: str = "float32"
    name: str = "call"
    kind: str = ""
    source: str = ""
    twin: bool = True
    set: str = "listed"
    margins: list | None = None  # the input is what is left of a larger tensor without so many cells at each end
    gradient: str | dict | None = None  # its layout, if that is not the result's

    @property
    def dims(self):
        return int(self.op[-2])

    @property
    def is_max(self):
        return "max" in self.op

    @property
    def has_indices(self):
        """Whether the caller asks for them, or PyTorch's function always makes them."""
        return self.op.startswith("adaptive_max") or self.kwargs.get("return_indices", False)

    @property
    def is_global(self):
        """Whether it is an average that PyTorch turns into `mean`. Under `enable()` its backward is PyTorch's."""
        return self.op.startswith("adaptive_avg") and set(self._listed(self.kwargs["output_size"], 1)) == {1}

    @property
    def directions(self):
        """A max pool has less to write if no gradient is needed."""
        return ("forward", "backward", *["no gradient"] * (self.is_max and not self.has_indices))

    @property
    def group(self):
        """The row of the summary that it counts towards."""
        if self.set != "listed":
            return ("wide " if self.kind == "wide" else "other ") + ("max" if self.is_max else "averages")
        if self.is_max:
            return "max and adaptive max"
        if self.dims < 3:
            return "1D and 2D averages"
        return f"3D averages, {self.kind}" if self.kind in ("wide", "global") else "3D averages"

    @property
    def side(self):
        """The longest of a fixed window."""
        return max(self._listed(self.kwargs.get("kernel_size", 0), 0))

    def input(self, device="cuda"):
        order = memory_order(self.layout, len(self.shape))
        sides = list(zip(self.shape, self.margins or [0] * len(self.shape), strict=True))
        whole = [side + 2 * margin for side, margin in sides]
        x = torch.empty_permuted(whole, order, dtype=getattr(torch, self.dtype), device=device)
        x = x[tuple(slice(margin, margin + side) for side, margin in sides)]
        return x if device == "meta" else x.normal_()

    def pool(self, x):
        result = getattr(F, self.op)(x, **self.kwargs)
        return result[0] if isinstance(result, tuple) else result

    def bytes_moved(self):
        """Input plus output, plus int64 indices where the caller gets them. The backward moves the same."""
        outputs = math.prod(describe(self.call("forward"))[1][0].shape)
        itemsize = getattr(torch, self.dtype).itemsize
        return math.prod(self.shape) * itemsize + outputs * (itemsize + 8 * self.has_indices)

    def call(self, direction, device="cuda:0"):
        """As the planner sees it. This needs no GPU."""
        x, family, given = self.input("meta"), FAMILY_OF[self.op], dict(self.kwargs)
        x = x.unsqueeze(-2) if self.dims == 1 else x
        for name, along_a_row in {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_size": 1}.items():
            if given.get(name) is not None:
                given[name] = self._listed(given[name], along_a_row)
        form = Form.ATEN if len(self.directions) == 2 else Form.VALUES if direction == "no gradient" else Form.OFFSETS
        if family.is_adaptive:
            sizes = zip(given["output_size"], x.shape[-family.dims :], strict=True)
            given["output_size"] = [whole if size is None else size for size, whole in sizes]
            form = Form.MEAN if self.is_global and direction == "forward" else Form.ATEN
        image = outline(x)._replace(device=torch.device(device), aligned=x.storage_offset() * x.itemsize % 16 == 0)
        call = Call(Operator(family, form=form), Options.among(given), image)
        if direction != "backward":
            return call
        values, *winners = describe(call)[1]
        if self.gradient:
            shape = [*values.shape[:-2], *values.shape[-1:]] if self.dims == 1 else values.shape
            like = torch.empty_permuted(shape, memory_order(self.gradient, len(shape)), device="meta")
            values = values._replace(strides=(like.unsqueeze(-2) if self.dims == 1 else like).stride())
        return backward_of(call, (values, *winners))

    def _listed(self, value, along_a_row):
        values = list(value) if isinstance(value, list | tuple) else [value] * self.dims
        return [along_a_row] * (self.dims == 1) + values


def load(level="comprehensive", dtypes=(), sets=("listed",)):
    """Each set is `listed`, `field`, `hard`, or `sweep`, `twisted` or `filters`, with `[:SEED[:COUNT]]`.

    `comprehensive` adds a channels-last twin of each contiguous 2D or 3D workload with 16 channels or more.
    """
    workloads = []
    for name in sets:
        if name.split(":")[0] == "filters":
            workloads += filters.load(*map(int, name.split(":")[1:]))
            continue
        for workload in (Workload(**row, set=name.split(":")[0]) for row in _rows(name)):
            workloads.append(workload)
            is_batch = workload.dims > 1 and len(workload.shape) == workload.dims + 2
            has_twin = workload.twin and workload.layout == "contiguous" and is_batch and workload.shape[1] >= 16
            if level == "comprehensive" and has_twin:
                workloads.append(replace(workload, name=workload.name + "+cl", layout="channels_last"))
    if dtypes:
        return [replace(w, name=f"{w.name}-{dtype}", dtype=dtype) for w in workloads for dtype in dtypes]
    return workloads


def named(name):
    """A workload of any set."""
    sets = [*_FILES, "filters"]
    if name.startswith(("sweep-", "twisted-", "filters-")):
        kind, seed, number = name.split("-")
        sets = [f"{kind}:{seed}:{int(number) + 1}"]
    found = [workload for workload in load(sets=sets) if workload.name == name]
    if not found:
        raise ValueError(f"there is no workload named {name!r}")
    return found[0]


def _rows(name):
    if name in _FILES:
        return json.loads(Path(__file__).with_name(_FILES[name]).read_text())
    kind, *numbers = name.split(":")
    if kind not in ("sweep", "twisted") or len(numbers) > 2:
        raise ValueError(
            f"unknown set {name!r}; the sets are listed, field, hard, and sweep, twisted or filters[:SEED[:COUNT]]"
        )
    seed, count = *map(int, numbers), *(HELD_OUT_SEED, 300 if kind == "sweep" else 120)[len(numbers) :]
    return sweep.rows(seed, count) if kind == "sweep" else sweep.twisted_rows(seed, count, _moves_enough)


def _moves_enough(row):
    with contextlib.suppress(Declined):  # no window fits
        return 20e6 < Workload(**row).bytes_moved() < 300e6
    return False


def scan_shapes(count=200):
    """Volumes whose size changes from call to call, as scans' do."""
    rng = random.Random(0)
    return [(1, 8, rng.randint(16, 96), rng.randint(32, 192), rng.randint(32, 192)) for _ in range(count)]
