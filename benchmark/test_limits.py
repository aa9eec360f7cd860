"""Shapes that are not among the workloads, and on which flagpool is furthest from the floor."""

import pytest

from benchmark.measure import DIRECTIONS, measure
from benchmark.workloads import Workload


def sliding(side, **options):
    return {"kernel_size": side, "stride": 1, "padding": side // 2, **options}


CALLS = [
    ("avg_pool3d", (16, 512, 8, 7, 7), "float16", "3x3x3 sliding", sliding(3, count_include_pad=False)),
    ("avg_pool3d", (2, 4, 91, 109, 91), "float16", "5x5x5 sliding", sliding(5)),
    ("avg_pool3d", (2, 2, 96, 96, 96), "float16", "31x31x31 sliding", sliding(31)),
    ("avg_pool3d", (1, 32, 50, 100, 121), "float16", "3, (1, 2, 2), 1", sliding(3, stride=(1, 2, 2))),
    ("adaptive_avg_pool3d", (2, 3, 30, 180, 320), "float16", "to 16x112x112", {"output_size": (16, 112, 112)}),
    ("adaptive_max_pool3d", (2, 4, 96, 96, 96), "float32", "to 1", {"output_size": 1}),
    ("max_pool2d", (16, 512, 20, 20), "float16", "13x13 sliding", sliding(13)),
    ("max_pool3d", (1, 4, 96, 96, 96), "float32", "5x5x5 sliding", sliding(5)),
    ("max_pool3d", (1, 2, 128, 128, 128), "float32", "7x7x7 sliding", sliding(7)),
]
LIMITS = [
    Workload(f"{op} {window}, {'x'.join(map(str, shape))} {dtype}", "limit", op, shape, kwargs, "contiguous", dtype, "")
    for op, shape, dtype, window, kwargs in CALLS
]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.name)
def test_limit(benchmark, pytestconfig, record, limit, direction):
    record({**measure(benchmark, pytestconfig, limit, direction), "group": "limits"})
