"""The parts of the benchmark that need no GPU."""

import functools
import time

import pytest
import torch

from benchmark import fit, gate, measure, processes, summary, tune, workloads
from flagpool._schedule import cost_model
from tests.cases import ROOT


def test_a_right_result_agrees_even_where_it_is_subnormal():
    gradient = torch.randn(4096) / 96**3  # of a global average
    tolerance = torch.finfo(torch.float16).eps
    assert measure.agrees(gradient.half(), gradient, tolerance)
    assert not measure.agrees((gradient * 1.02).half(), gradient, tolerance)
    assert not measure.agrees(torch.full_like(gradient, torch.nan).half(), gradient, tolerance)


def test_the_tuners_candidates_may_differ_by_one_rounding_and_no_more():
    for step, steps in ((2**-24, 60), (2**-10, 1500)):  # subnormal, and normal
        expected = torch.tensor([steps * step, 0], dtype=torch.float16)
        assert tune.is_close(expected + step, expected)
        assert not tune.is_close(expected + 4 * step, expected)
        assert not tune.is_close(expected * torch.nan, expected)


def _period():
    start = time.monotonic()
    time.sleep(0.1)
    return start, time.monotonic()


def _job(fails=False):
    if fails:
        raise ValueError("no warm-up")
    warm_up = _period()
    return lambda: (warm_up, _period())


def test_a_job_is_timed_alone_and_a_failure_loses_no_other_row():
    rows = []
    with pytest.raises(ValueError, match="no warm-up"):
        rows += processes.rows_of([functools.partial(_job, fails=True), _job, _job])
    warm_ups, (first, second) = zip(*rows, strict=True)
    assert max(end for _, end in warm_ups) <= min(first[0], second[0])
    assert min(first[1], second[1]) <= max(first[0], second[0])


def test_the_fit_gives_the_coefficients_that_are_shipped():
    rows = [row for path in sorted(gate.RESULTS.glob("*_candidates.jsonl.gz")) for row in tune.read(path)]
    assert fit.flat(fit.fitted(map(tune.restored, rows))) == pytest.approx(fit.flat(cost_model.COEFFICIENTS), rel=0.02)


def test_the_gate_fails_on_each_kind_of_regression():
    rows = gate.committed_for("NVIDIA H100")
    call = max((row for row in rows if "copy" in row), key=lambda row: row["flagpool"])
    step = next(row for row in rows if row.get("table") == "networks")

    def changed(chosen, column, factor):
        return [{**row, column: row[column] * factor} if row in chosen else row for row in rows]

    assert not list(gate.regressions(rows, changed([call], "flagpool", 1.02)))
    for worse in (
        changed([call], "flagpool", 1.2),
        changed([row for row in rows if row.get("group") == call["group"]], "flagpool", 1.05),
        changed([step], "speed-up", 0.8),
        [row for row in rows if row is not call],
    ):
        assert list(gate.regressions(rows, worse))
    assert list(gate.regressions(gate.committed_for("NVIDIA A100"), rows))


def test_the_gate_times_the_calls_of_the_committed_rows():
    timed = {(each.name, way): each for each in workloads.load(sets=gate.SETS) for way in each.directions}
    rows = [row for card in ("H100", "H200") for row in gate.committed_for(card)]
    calls = [row for row in rows if "copy" in row and row["group"] not in summary.SIDE_GROUPS]
    assert calls
    for row in calls:
        assert timed[row["workload"], row["direction"]].bytes_moved() == row["bytes"]


def test_the_manual_quotes_the_stored_rows():
    manual = " ".join((ROOT / "docs/performance.md").read_text().split())
    tables = summary.sections(gate.committed_for("H100"))
    tables["layers"] = summary.sections(summary.read(gate.RESULTS / "h100_cudnn_benchmark.jsonl"))["means, layers"]
    for title in ("networks", "programs", "compiled losses", "overview", "layers", "changing shapes"):
        for line in tables[title]:
            assert "| {} | {} | {} | {} |".format(*line.values()) in manual
