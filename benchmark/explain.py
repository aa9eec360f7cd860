"""Prints the plan of every benchmark workload, with no GPU: `python -m benchmark.explain > tests/plans.txt`."""

import torch

from benchmark import workloads
from flagpool._lowering.lower import lowered
from flagpool._ops.contract import describe
from flagpool._ops.operators import Operator
from flagpool._schedule import plan


def problems(workload):
    operator = Operator(workload.is_max, "adaptive" in workload.op, max(workload.dims, 2), False)
    x, kwargs = workload.input("meta"), workload.kwargs
    x = x.unsqueeze(-2) if workload.dims == 1 else x

    def listed(value, along_row):
        return [along_row] * (workload.dims == 1) + (value if isinstance(value, list) else [value] * workload.dims)

    if operator.adaptive:
        options = [list(workload.pool(x.float()).shape[-operator.dims :])]
    else:
        kernel = kwargs["kernel_size"]
        options = [listed(kernel, 1), listed(kwargs.get("stride", kernel), 1), listed(kwargs.get("padding", 0), 0)]
        options += [[1]] * workload.is_max + [kwargs.get("ceil_mode", False)]
        options += [kwargs.get("count_include_pad", True), kwargs.get("divisor_override")] * (not workload.is_max)
    call = describe(operator, [x], options)
    y, *indices = (torch.empty_strided(*layout[:2], dtype=layout.dtype, device="meta") for layout in call.results)
    backward = describe(operator._replace(backward=True), [y, x, *indices], [] if operator.adaptive else options)
    return {"forward": call.problem, "backward": backward.problem}


def snapshot():
    for workload in workloads.load():
        for direction, whole in problems(workload).items():
            yield f"{workload.name} {direction}"
            for problem, schedule in plan(whole):
                sizes = " ".join(f"{axis.windows.source}>{axis.windows.size}" for axis in problem.axes)
                axes, *tile = schedule
                programs = lowered(problem, schedule).programs
                yield f"  {sizes}: {[tuple(axis) for axis in axes]} {tile}, {programs} programs"


if __name__ == "__main__":
    print("\n".join(snapshot()))
