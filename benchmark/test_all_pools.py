"""The GPU time of every workload, in each direction. `-k max`, `--sets` and `--dtypes` narrow it."""

from benchmark.measure import measure


def test_workload(benchmark, pytestconfig, record, workload, direction):
    record(measure(benchmark, pytestconfig, workload, direction))
