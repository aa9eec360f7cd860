"""A small case for every way through the kernels.

`python -m tests.paths compile TARGET` compiles them all, with no GPU.
`python -m tests.paths run` runs them on exact allocations, for compute-sanitizer.
"""

import sys
from dataclasses import replace

import torch

import flagpool
from benchmark.workloads import memory_order
from flagpool._runtime import launch as _launch
from tests.cases import Case, both_ways, instrumented, planning_only

CL = "channels_last"
K3S1 = {"kernel_size": 3, "stride": 1, "padding": 1}
K3S2 = {"kernel_size": 3, "stride": 2, "padding": 1}


def busy(op, shape, kwargs, layout="contiguous", dtype="float16"):
    return Case(op, shape, kwargs, layout, dtype, "special", busy=True)


def idle(op, shape, kwargs, layout="contiguous", dtype="float16"):
    return Case(op, shape, kwargs, layout, dtype, "special")


CASES = {
    "tiny": idle("avg_pool3d", (1, 2, 4, 5, 6), {**K3S2, "ceil_mode": True}),
    "tiny max": idle("max_pool2d", (1, 2, 7, 8), {**K3S2, "dilation": 2}),
    "disjoint rows": busy("avg_pool3d", (1, 4, 4, 4, 16), {"kernel_size": 2}, dtype="bfloat16"),
    "odd rows": busy("avg_pool2d", (2, 8, 5, 7), {"kernel_size": 2}),
    "walked rows": busy("avg_pool3d", (1, 1, 9, 5, 8), {**K3S1, "count_include_pad": False}, dtype="float32"),
    "uneven rows": busy("adaptive_avg_pool3d", (1, 8, 17, 12, 22), {"output_size": (4, 5, 3)}),
    "resized rows": busy("adaptive_avg_pool3d", (1, 1, 21, 7, 11), {"output_size": (16, 5, 7)}),
    "enlarged rows": busy("adaptive_avg_pool1d", (1, 2, 3), {"output_size": 200}),
    "whole rows": idle("adaptive_avg_pool2d", (1, 4, 12, 24), {"output_size": 1}, dtype="float64"),
    "head": busy("avg_pool3d", (1, 4, 3, 8, 8), {"kernel_size": (2, 7, 7), "stride": 1}),
    "channels": busy("avg_pool2d", (1, 16, 6, 5), {**K3S1, "count_include_pad": False}, CL),
    "transposed channels": busy("avg_pool3d", (1, 24, 4, 4, 8), {"kernel_size": 2}, CL),
    "walked channels": busy("avg_pool3d", (1, 8, 8, 3, 8), K3S1, CL),
    "uneven channels": busy("adaptive_avg_pool2d", (1, 8, 14, 11), {"output_size": (4, 3)}, CL),
    "whole channels": idle("adaptive_avg_pool3d", (1, 16, 4, 12, 12), {"output_size": 1}, CL),
    "passes by axis": busy("avg_pool3d", (1, 1, 9, 9, 12), {"kernel_size": 9, "stride": 1, "padding": 4}),
    "passes by axis, counted": busy(
        "avg_pool3d", (1, 2, 7, 8, 8), {"kernel_size": 7, "stride": 1, "padding": 3, "count_include_pad": False}
    ),
    "passes by stride": busy("avg_pool3d", (1, 2, 9, 10, 12), {"kernel_size": 7, "stride": 2, "padding": 3}),
    "passes by row": busy("avg_pool2d", (1, 4, 12, 12), {"kernel_size": 10, "stride": 1}),
    "passes by depth": busy("avg_pool3d", (1, 4, 8, 7, 7), {**K3S2, "stride": (1, 2, 2)}),
    "passes by bins": busy("adaptive_avg_pool3d", (1, 8, 16, 14, 16), {"output_size": (4, 3, 3)}),
    "passes by bins, walked": busy("adaptive_avg_pool3d", (1, 1, 17, 14, 16), {"output_size": (5, 3, 5)}),
    "passes by bins, enlarged": busy("adaptive_avg_pool3d", (1, 2, 5, 5, 7), {"output_size": (9, 11, 12)}),
    "passes by layout": busy("avg_pool3d", (1, 2, 8, 6, 8), K3S2, {"permute": [0, 1, 4, 3, 2]}),
    "passes by factor": idle(
        "avg_pool1d", (1, 24, 90), {"kernel_size": 36, "stride": 1, "padding": 3}, dtype="float32"
    ),
    "passes by chunk": idle("adaptive_avg_pool2d", (1, 1, 256, 264), {"output_size": 1}, dtype="float32"),
    "max of rows": busy("max_pool2d", (1, 4, 8, 16), K3S2),
    "max of odd rows": busy("max_pool1d", (2, 8, 7), K3S1, dtype="float32"),
    "max in 3D": busy("max_pool3d", (1, 1, 4, 4, 4), K3S1, dtype="float32"),
    "max of uneven rows": idle("adaptive_max_pool2d", (1, 2, 23, 22), {"output_size": (2, 3)}),
    "max of channels": busy("max_pool2d", (1, 8, 7, 7), K3S2, CL),
    "max of whole channels": idle("adaptive_max_pool3d", (1, 8, 2, 24, 24), {"output_size": (2, 1, 1)}, CL),
}


def features(tile):
    """The branches of the kernels that a tile takes."""
    taken = {
        "walk": tile.walk_axis >= 0,
        "unrolled": not tile.loops and tile.walk_axis < 0,
        "loop": tile.loops,
        "lanes": tile.lanes > 1,
        "row vectors": tile.vector > 1,
        "vector stores": tile.store > 1,
        "packed stores": tile.pack > 1,
        "repeats": tile.planes > 1 and tile.width == 1,
        "several blocks": tile.width == 1 and tile.blocks * tile.lanes > 32 * tile.warps,
        "short numbers": tile.short,
        "channels": tile.width > 1,
        "transposition": tile.transposes,
        "counts": any(axis.counted for axis in tile.axes),
    }
    return {(tile.reduction, name) for name, is_taken in taken.items() if is_taken}


_COMMON = ("unrolled", "row vectors", "vector stores", "packed stores", "repeats", "channels", "short numbers")
EVERY_FEATURE = {
    *((reduction, name) for reduction in ("mean", "weighted_sum", "max", "max_grad") for name in _COMMON),
    *((reduction, name) for reduction in ("mean", "weighted_sum") for name in ("walk", "counts", "loop")),
    *((reduction, name) for reduction in ("mean", "max") for name in ("lanes", "loop", "transposition")),
    ("max_grad", "loop"),
    ("weighted_sum", "several blocks"),
}


def run(case, device):
    order = memory_order(case.layout, len(case.shape))
    x = torch.empty_permuted(case.shape, order, dtype=getattr(torch, case.dtype), device=device).normal_()
    with flagpool.enable():
        both_ways(case, x)


def compile_all(target):
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", target, 64) if target.startswith("gfx") else GPUTarget("cuda", int(target[3:]), 32)
    wide = [replace(CASES[name], wide=True) for name in ("walked rows", "whole channels", "max of uneven rows")]
    count = 0
    for case in (*CASES.values(), *wide):
        with planning_only(case.busy, case.wide) as kernels:
            run(case, "cpu")
        count += sum(bool(_launch.build(*kernel, target).kernel) for kernel in kernels)
    print(f"compiled {count} kernels")


def run_all():
    for case in CASES.values():
        for wide in (False, True):
            with instrumented(case.busy, wide, guarded=False):
                run(case, "cuda")
    torch.cuda.synchronize()
    print(flagpool.report())


if __name__ == "__main__":
    {"compile": compile_all, "run": run_all}[sys.argv[1]](*sys.argv[2:])
