"""Lists a small case for every path through the kernels.

`python -m tests.paths compile TARGET [STEP]` compiles them, or every STEP-th, with no GPU. `python -m tests.paths run`
runs them on exact allocations, for compute-sanitizer.
"""

import re
import sys
from collections import defaultdict

import torch
import torch.nn.functional as F

import flagpool
from benchmark.sweep import memory_order
from flagpool._runtime.build import Target, build
from tests.cases import Case, both_ways, instrumented, planning_only
from tests.choosers import features, preferring
from tests.filters import Filter
from tests.tuple_lengths import confusable_functions

CL = "channels_last"


def window(kernel, stride=1, **options):
    return {"kernel_size": kernel, "stride": stride, "padding": kernel // 2, **options}


def case(op, shape, kwargs, wants, layout="contiguous", dtype="float16", forms=("offsets",)):
    return Case(op, shape, kwargs, layout, dtype, "special", wants=tuple(wants.split(", ")), forms=forms)


UNCOUNTED = {"count_include_pad": False}
ALL = ("indices", "offsets", "values")
CASES = {
    "tiny": case("avg_pool3d", (1, 2, 4, 5, 6), window(3, 2, ceil_mode=True), "tiny"),
    "tiny max": case("max_pool2d", (1, 2, 7, 8), window(3, 2, dilation=2), "tiny", forms=ALL),
    "disjoint rows": case(
        "avg_pool3d", (1, 4, 4, 4, 16), {"kernel_size": 2}, "unrolled, row vectors, vector stores", dtype="bfloat16"
    ),
    "counted rows": case("avg_pool2d", (1, 2, 5, 16), window(3, **UNCOUNTED), "unrolled, row vectors, vector stores"),
    "odd rows": case("avg_pool2d", (2, 8, 5, 7), window(3, 2, **UNCOUNTED), "repeats, packed stores"),
    "walked rows": case("avg_pool3d", (1, 1, 9, 5, 8), window(3, **UNCOUNTED), "walk", dtype="float32"),
    "uneven rows": case("adaptive_avg_pool2d", (1, 8, 17, 22), {"output_size": (2, 3)}, "loop, lanes"),
    "bins": case("adaptive_avg_pool3d", (1, 8, 9, 9, 19), {"output_size": 2}, "bins"),
    "resized rows": case("adaptive_avg_pool3d", (1, 1, 21, 7, 11), {"output_size": (16, 5, 7)}, "walk"),
    "enlarged rows": case("adaptive_avg_pool1d", (2, 8, 3), {"output_size": 50}, "loop, packed stores"),
    "odd planes": case("avg_pool2d", (2, 8, 5, 7), {"kernel_size": (5, 7)}, "repeats, packed stores"),
    "whole rows": case("adaptive_avg_pool2d", (1, 4, 12, 24), {"output_size": 1}, "lanes", dtype="float64"),
    "channels": case("avg_pool2d", (1, 16, 6, 5), window(3, **UNCOUNTED), "channels", CL),
    "transposed channels": case("avg_pool3d", (1, 24, 4, 4, 8), {"kernel_size": 2}, "transposition", CL),
    "long rows": case("avg_pool1d", (1, 2, 64), window(41), "unrolled, row vectors"),
    "slid rows": case("avg_pool2d", (1, 1, 11, 16), window(7), "slide, row vectors"),
    "exchanged row": case("avg_pool1d", (1, 4, 90), window(37), "exchange", dtype="float32"),
    "exchanged row, slid": case("avg_pool2d", (1, 1, 19, 21), window(13, **UNCOUNTED), "exchange, slide"),
    "exchanged row, walked": case("avg_pool3d", (1, 1, 7, 8, 9), window(7), "exchange, walk"),
    "exchanged channels": case("avg_pool2d", (1, 8, 6, 9), window(5), "exchange, channels", CL),
    "passes": case("avg_pool3d", (1, 2, 7, 8, 8), window(7, **UNCOUNTED), "separable_passes"),
    "passes by layout": case(
        "avg_pool3d", (1, 2, 8, 6, 8), window(3, 2), "separable_passes, transposition", {"permute": [0, 1, 4, 3, 2]}
    ),
    "passes by chunk": case(
        "adaptive_avg_pool2d", (1, 1, 33, 40), {"output_size": 1}, "split_reduction", dtype="float32"
    ),
    "max of rows": case("max_pool2d", (1, 4, 8, 16), window(3, 2), "unrolled, row vectors, vector stores", forms=ALL),
    "odd halves": case("max_pool2d", (2, 64, 5, 7), {"kernel_size": 2}, "repeats, packed stores"),
    "max of odd rows": case("max_pool1d", (2, 16, 7), window(3), "repeats, packed stores"),
    "max walked": case("max_pool3d", (1, 1, 4, 4, 4), window(3), "walk", dtype="float32", forms=("offsets", "values")),
    "max of uneven rows": case("adaptive_max_pool2d", (1, 2, 23, 22), {"output_size": (2, 3)}, "lanes, loop, scatter"),
    "max resized": case("adaptive_max_pool2d", (1, 2, 13, 11), {"output_size": (9, 7)}, "looped blocks"),
    "max of large windows": case(
        "max_pool2d", (1, 2, 16, 16), {"kernel_size": 8}, "lanes, scatter", forms=("offsets", "values")
    ),
    "max with strides and dilation": case(
        "max_pool2d", (1, 2, 23, 26), {"kernel_size": 4, "stride": (4, 2), "dilation": (6, 3)}, "loop, gaps", forms=ALL
    ),
    "max of channels, walked": case("max_pool2d", (1, 8, 9, 7), window(3, 2, padding=0), "walk", CL, "float32"),
    "max of channels": case("max_pool2d", (1, 8, 7, 7), window(3, 2), "channels", CL),
    "max transposed": case("adaptive_max_pool3d", (1, 8, 2, 6, 6), {"output_size": 2}, "transposition", CL),
    "max exchanged": case("max_pool2d", (1, 2, 9, 11), window(7), "exchange", forms=ALL),
    "max of small planes": case("max_pool2d", (1, 2, 7, 7), window(5), "exchange, padded stack"),
    "max walked in pairs": case("max_pool3d", (1, 1, 5, 4, 8), window(3), "walk, pairs, row vectors"),
    "passes of max": case(
        "max_pool3d", (1, 1, 9, 8, 8), window(7), "separable_passes, exchange, slide, passed-on argmax", forms=ALL
    ),
    "passes of max, exchanged": case(
        "max_pool2d", (1, 1, 13, 16), window(9), "separable_passes, exchange, channels", forms=ALL
    ),
    "passes of max, looped": case("max_pool2d", (1, 4, 12, 9), window(9), "separable_passes, loop", CL),
    "passes of max, out of order": case(
        "adaptive_max_pool3d", (1, 2, 15, 4, 3), {"output_size": (2, 5, 4)}, "separable_passes, disorder"
    ),
    "passes of max by chunk": case("max_pool1d", (1, 2, 1100), {"kernel_size": 1100}, "split_reduction", forms=ALL),
}


def filtering(shape, kernel, wants, weights="separable", **fields):
    options = {name: fields.pop(name) for name in ("stride", "padding", "dilation", "output_padding") if name in fields}
    return Filter(shape, kernel, options, weights, special=True, wants=tuple(wants.split(", ")), **fields)


FILTERS = {
    "tiny": filtering(
        (2, 2, 5, 6), (2, 3), "tiny, found taps", "random", stride=2, padding=2, dilation=(3, 1), bias=True
    ),
    "rows": filtering(
        (1, 2, 6, 16), (3, 3), "unrolled, row vectors, vector stores", "random", padding=1, dtype="float16"
    ),
    "strided rows": filtering((1, 2, 7, 16), (3, 4), "unrolled", "random", stride=2, padding=1, multiplier=2),
    "long rows": filtering((1, 2, 64), (37,), "chunks, row vectors", padding=18),
    "looped": filtering((1, 1, 5, 12, 7), (3, 5, 4), "loop", "random", padding=2, dtype="float64"),
    "channels": filtering(
        (1, 24, 5, 6), (3, 3), "channels", "random", padding=1, layout=CL, bias=True, dtype="bfloat16"
    ),
    "filters of channels": filtering(
        (1, 5, 4, 6), (3, 3), "row vectors, moved weights", "random", multiplier=4, layout=CL, gradient=CL
    ),
    "copied first": filtering(
        (2, 16, 5, 6), (3, 3), "copy_first, copied source, moved weights", "random", layout=CL, dtype="float16"
    ),
    "copied first, if not separable": filtering(
        (1, 16, 5, 6), (3, 3), "separable, copy_first, copied source, moved weights", "random", layout=CL
    ),
    "separable": filtering((1, 2, 9, 12), (3, 5), "separable, unrolled", padding=2, bias=True),
    "separable, walked": filtering((1, 2, 13, 16), (5, 5), "separable, walk, row vectors", padding=2),
    "separable, strided": filtering((1, 1, 12, 11), (4, 4), "separable, walk", "box", stride=2, weight_layout="shared"),
    "separable in passes": filtering(
        (1, 2, 6, 7, 8), (3, 4, 5), "separable, separable_passes", padding=1, bias=True, layout=CL
    ),
    "mostly padding": filtering((2, 1, 12, 9), (11, 9), "found taps", "random", multiplier=2),
    "trained rows": filtering(
        (2, 2, 5, 16),
        (3, 3),
        "weight_gradient, row vectors, vector stores, overhangs",
        "random",
        padding=1,
        dtype="float16",
        trained=True,
        bias=True,
    ),
    "trained channels": filtering(
        (2, 22, 3, 5, 6),
        (3, 3, 3),
        "weight_gradient, channels, loop, moved weights",
        "random",
        padding=1,
        layout=CL,
        gradient=CL,
        dtype="bfloat16",
        trained=True,
    ),
    "trained, long": filtering(
        (3, 1, 500), (37,), "weight_gradient, chunks", "random", padding=18, multiplier=2, trained=True
    ),
    "transposed": filtering(
        (1, 2, 4, 5),
        (3, 4),
        "unrolled",
        "random",
        stride=2,
        padding=1,
        output_padding=1,
        multiplier=3,
        bias=True,
        transposed=True,
        trained=True,
    ),
}

_COMMON = ("tiny", "unrolled", "loop", "row vectors", "vector stores", "repeats", "channels", "exchange")
EVERY_FEATURE = {
    *((reduction, name) for reduction in ("mean", "weighted_sum", "max", "max_grad") for name in _COMMON),
    *((reduction, name) for reduction in ("mean", "weighted_sum", "max") for name in ("walk", "slide")),
    *((reduction, name) for reduction in ("mean", "max") for name in ("lanes", "transposition", "packed stores")),
    *(("max", name) for name in ("disorder", "passed-on argmax", "padded stack")),
    *(("max_grad", name) for name in ("pairs", "walk", "padded stack")),
    *(("max_grad", name) for name in ("scatter", "redo", "passed-on argmax", "looped blocks", "gaps")),
    ("mean", "counts"),
    ("max_grad", "clear_flag"),
}


def run(case, device):
    order = memory_order(case.layout, len(case.shape))
    x = torch.empty_permuted(case.shape, order, dtype=getattr(torch, case.dtype), device=device).normal_()
    with flagpool.enable():
        for form in case.each_form:
            both_ways(case, x, form=form)


def plans_of(case, int64_index=False):
    with planning_only(case.chooser, int64_index or case.int64_index) as plans:
        run(case, "cpu")
    return plans


def reached(cases):
    passes = (each for case in cases for plan in plans_of(case) for each in plan.passes)
    return {(each.problem.reduction.name, name) for each in passes for name in features(each)}


def kernels():
    int64_index = ("walked rows", "max exchanged", "max of uneven rows", "passes of max, out of order")
    plans = [plan for case in CASES.values() for plan in plans_of(case)]
    plans += [plan for name in int64_index for plan in plans_of(CASES[name], int64_index=True)]
    for each in FILTERS.values():
        with planning_only(each.chooser) as filtered, flagpool.enable():
            each.both_ways(*each.placed(*each.tensors(), device="cpu"))
        plans += filtered
    with planning_only(preferring("separable_passes", "exchange", "lanes")) as masks:
        for dtype in (torch.bool, torch.int64):
            flagpool.functional.max_pool2d(torch.zeros(1, 1, 9, 9, dtype=dtype), 7, 1, 3)
    with planning_only(preferring("unrolled", "row vectors")) as labels:
        flagpool.functional.max_pool2d(torch.zeros(1, 2, 8, 16, dtype=torch.int8), 3, 1, 1)
    with planning_only() as converted, flagpool.enable():
        assert F.max_pool2d(torch.zeros(1, 2, 8, 8, requires_grad=True), 2).grad_fn._saved_result1 is not None
    plans += masks + labels + converted
    return list(dict.fromkeys(step.launch.kernel for plan in plans for step in plan.steps))


def shifts_that_ptxas_mixes_up(ptx):
    """Return each group of three or more `x * s * k + c` with one x and one c, whose constants k differ."""
    pattern = r"\b(mul\.lo|mad\.lo|shl|add)\.[bs]\d+\s+(%\w+), (%\w+), ([%\w-]+)(?:, (%\w+))?;"
    products, scaled, sums = {}, {}, defaultdict(list)
    for operation, result, a, b, c in re.findall(pattern, ptx):
        if operation == "mul.lo" and b[0] == "%":
            products[result] = a, b
        elif operation != "add" and a in products and b[0] != "%":
            scaled[result] = products[a], 2 ** int(b) if operation == "shl" else int(b)
        for term, addend in {"add": [(a, b), (b, a)], "mad.lo": [(result, c)]}.get(operation, ()):
            for x in scaled[term][0] if term in scaled else ():
                sums[x, addend].append(scaled[term][1])
    return [constants for constants in sums.values() if len(constants) > 2 and len(set(constants)) > 1]


def compile_all(name, step=1):
    target = Target("hip", name, 64) if name.startswith("gfx") else Target("cuda", int(name[3:]), 32)
    for kernel in kernels()[:: int(step)]:
        with confusable_functions() as confusable:
            compiled = build(kernel, target)
        assert not confusable, confusable
        ptx = compiled.asm.get("ptx", "")
        assert "16x2" not in ptx.replace("f16x2", ""), "ptxas can get packed integers wrong"
        assert "0xffffffffffffff80;" not in ptx, "Triton packs a negative `other` wrongly"
        assert not shifts_that_ptxas_mixes_up(ptx)
        # Only the inline PTX: in plain Triton, LLVM may write `a > b` as `b < a`.
        if (
            ptx
            and kernel.spec.ptx
            and kernel.spec.reduction.name == "max"
            and kernel.pointers[0].type in ("fp16", "fp32")
        ):
            assert not re.search(r"setp\.l[te]\S*\.f32|\bmin\S*\.f32", ptx), "a max takes the larger value"
        assert not ptx or kernel.spec.traversal.name in ("clear_flag", "separability") or "pmevent" in ptx, (
            "ptxas would take the loads one by one"
        )
        assert ("griddepcontrol.wait" in ptx) == (kernel.spec.launch_pdl and name == "sm_90")
        assert getattr(compiled.metadata, "launch_pdl", False) == ("griddepcontrol.wait" in ptx)
        if kernel.spec.memory.pack > 1 and kernel.spec.tile.width == 1:
            assert ptx.count("shr.u64") <= 5 * len(kernel.spec.axes), "a thread's planes share their positions"
        if kernel.spec.exchange.axis >= 0 and kernel.spec.reduction.name == "mean" and not kernel.spec.tile.transposes:
            assert ptx.count("bar.sync") <= 2 * len(kernel.spec.exchange.rounds), (
                "an exchange takes one trip through shared memory"
            )
        print(compiled.name)


def run_all():
    for each in CASES.values():
        for int64_index in (False, True):
            with instrumented(each.chooser, int64_index, guarded=False):
                run(each, "cuda")
    for each in FILTERS.values():
        for int64_index in (False, True):
            with instrumented(each.chooser, int64_index, guarded=False), flagpool.enable():
                each.both_ways(*(t if t is None else t.cuda() for t in each.tensors()))
    torch.cuda.synchronize()
    print(flagpool.report())


if __name__ == "__main__":
    {"compile": compile_all, "run": run_all}[sys.argv[1]](*sys.argv[2:])
