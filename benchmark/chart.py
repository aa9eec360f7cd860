"""Draws the chart of the docs: `python -m benchmark.chart benchmark/results/h200.jsonl docs/performance.png`."""

import random
import sys
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmark import summary

SERIES = {
    "aten": ("PyTorch", "#c8553d"),
    "cudnn": ("cuDNN", "#8d99ae"),
    "flaggems": ("FlagGems", "#7b5ea7"),
    "inductor": ("Inductor", "#c79100"),
    "flagpool": ("flagpool", "#1b7f5c"),
}


def draw(rows):
    timed, jitter = summary.main_rows(rows), random.Random(0)
    groups = list(dict.fromkeys(line["workloads"] for line in summary.means(timed)))
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle(f"Time as a multiple of copying the same bytes, on an {rows[0]['card']}. A dot is one workload.")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, direction in zip(panels, ("forward", "backward"), strict=True):
        for (group,), members in summary.grouped([r for r in timed if r["direction"] == direction], "group").items():
            for place, (key, (label, colour)) in enumerate(SERIES.items()):
                if ratios := [row[key] / row["floor"] for row in members if summary.is_timed(row, key)]:
                    y, mean = groups.index(group) + 0.18 * (place - 2), geometric_mean(ratios)
                    heights = [y + jitter.uniform(-0.04, 0.04) for _ in ratios]
                    panel.scatter(ratios, heights, s=12, color=colour, alpha=0.55, linewidths=0, label=label)
                    panel.scatter([mean], [y], marker="|", s=100, color="black")
                    panel.text(max(ratios) * 1.25, y, f"{mean:.{1 if mean < 9.95 else 0}f}x", va="center", color=colour)
        for boundary in range(1, len(groups)):
            panel.axhline(boundary - 0.5, color="lightgrey", linewidth=0.6)
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set(xscale="log", xlim=(0.25, 4e4), title=direction, xlabel="lower is better; | is the geometric mean")
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(groups)), groups)
    panels[0].invert_yaxis()
    handles = dict(zip(*reversed(panels[0].get_legend_handles_labels()), strict=True))
    labels = [label for label, _ in SERIES.values() if label in handles]
    figure.legend(
        [handles[label] for label in labels],
        labels,
        loc="outside lower center",
        ncols=len(labels),
        frameon=False,
        markerscale=2,
    )
    return figure


if __name__ == "__main__":
    draw(summary.read(sys.argv[1])).savefig(sys.argv[2], dpi=130)
