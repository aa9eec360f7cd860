"""The parts of the benchmark that need no GPU."""

import torch

from benchmark import measure, summary
from tests.cases import ROOT


def test_a_right_result_agrees_even_where_it_is_subnormal():
    gradient = torch.randn(4096) / 96**3  # of a global average
    tolerance = torch.finfo(torch.float16).eps
    assert measure.agrees(gradient.half(), gradient, tolerance)
    assert not measure.agrees((gradient * 1.02).half(), gradient, tolerance)
    assert not measure.agrees(torch.full_like(gradient, torch.nan).half(), gradient, tolerance)


def test_the_manual_quotes_the_stored_rows():
    (stored,) = (ROOT / "benchmark/results").glob("*.jsonl")
    manual = " ".join((ROOT / "docs/performance.md").read_text().split())
    sections = summary.sections(summary.read(stored))
    wholes = "steps", "compiled", "small steps", "peak memory"
    for title in ("geometric means", "spread, field and sweep", "host", *wholes):
        for line in sections[title]:
            assert "| {} | {} | {} | {} |".format(*line.values()) in manual
