"""Time per byte as a workload grows, and the FlagGems shapes in each of their dtypes."""

from dataclasses import replace

import pytest

from benchmark import workloads
from benchmark.measure import measure

DIRECTIONS = ("forward", "backward")
BY_NAME = {workload.name: workload for workload in workloads.load("core")}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("batch", [1, 10, 104])  # 29 MB each
def test_time_per_byte(benchmark, pytestconfig, record, batch, direction):
    base = BY_NAME["large-k3s2"]
    grown = replace(base, name=f"large-k3s2 x {batch}", shape=[batch, *base.shape[1:]])
    record({**measure(benchmark, pytestconfig, grown, direction), "group": "scaling"})


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", [name for name in BY_NAME if name.startswith("gems")])
def test_flaggems_shapes(benchmark, pytestconfig, record, name, dtype, direction):
    retyped = replace(BY_NAME[name], name=f"{name} {dtype}", dtype=dtype)
    record({**measure(benchmark, pytestconfig, retyped, direction), "group": "dtypes"})
