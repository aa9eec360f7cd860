from pathlib import Path

from benchmark import explain


def test_the_plans_of_the_benchmark_are_the_committed_ones():
    assert list(explain.snapshot()) == Path(__file__).with_name("plans.txt").read_text().splitlines()
