"""Seeded 3D averages that the planner was not tuned on. After tuning on them, change the seed."""

import math
import random

import pytest

from benchmark.measure import DIRECTIONS, measure
from benchmark.workloads import Workload

SEED = 20261225
COUNTS = {"disjoint": 12, "overlapping": 18, "adaptive": 16, "head": 4, "wide": 5, "global": 5}
DISJOINT = [2, 2, 3, 4, (1, 2, 2), (2, 1, 1), (2, 4, 4), (1, 3, 3)]
OVERLAPPING = [  # kernel, stride, padding; a repeat makes one likelier
    (3, 1, 1),
    (3, 1, 0),
    (3, 2, 1),
    (3, 2, 1),
    (3, (1, 2, 2), 1),
    ((1, 3, 3), (1, 2, 2), (0, 1, 1)),
    ((1, 3, 3), 1, (0, 1, 1)),
    (2, 1, 0),
    (4, 2, 1),
    ((3, 1, 1), 1, (1, 0, 0)),
]


def draw_shape(rng, kind, channels_last):
    """A batch of clips, volumes or deep feature maps that suits the kind."""
    while True:
        style = rng.choice(["clip", "volume", "deep"])
        if style == "clip":
            side = rng.choice([20, 24, 27, 32, 40, 45, 48, 56, 64, 80])
            spatial = [rng.choice([8, 12, 16, 24, 32]), side, rng.choice([side, side, side + side // 2])]
            channels = rng.choice([24, 48, 64, 96, 192])
        elif style == "volume":
            spatial = [rng.choice([rng.randint(40, 180), 8 * rng.randint(5, 24)]) for _ in range(3)]
            channels = rng.choice([16, 32] if channels_last else [1, 2, 3, 8, 16])
        else:
            side = rng.choice([7, 8, 10, 12, 14, 16])
            spatial, channels = [rng.choice([4, 8, 16]), side, side], rng.choice([256, 384, 512, 832])
        shape = [rng.choice([1, 2, 4, 6, 8, 16]), channels, *spatial]
        if 6e6 < math.prod(shape) < 5e7 and style == {"head": "deep", "wide": "volume"}.get(kind, style):
            return shape


def draw_options(rng, kind, spatial):
    if kind == "disjoint":
        return {"kernel_size": rng.choice(DISJOINT), "ceil_mode": rng.random() < 0.2}
    if kind == "overlapping":
        kernel, stride, padding = rng.choice(OVERLAPPING + [(5, 1, 2), (5, 2, 2)] * (min(spatial) > 5))
        return {"kernel_size": kernel, "stride": stride, "padding": padding, "count_include_pad": rng.random() < 0.6}
    if kind == "head":
        return {"kernel_size": (rng.choice([2, 4, spatial[0]]), *spatial[1:]), "stride": 1}
    if kind == "wide":
        side = rng.choice([7, 9, 13, 15, 21])
        return {"kernel_size": side, "stride": 1, "padding": side // 2}
    if kind == "global":
        return {"output_size": 1}
    resized = [[max(size * 2 // shrink, 1) for size in spatial] for shrink in (3, 4, 5)]
    return {"output_size": rng.choice([(4, 7, 7), 3, 5, (None, 1, 1), (1, None, None), (1, 1, None), *resized])}


def draw():
    rng = random.Random(SEED)
    for kind, count in COUNTS.items():
        for _ in range(count):
            channels_last = kind != "wide" and rng.random() < 0.3
            shape = draw_shape(rng, kind, channels_last)
            options = draw_options(rng, kind, shape[2:])
            op = "adaptive_avg_pool3d" if "output_size" in options else "avg_pool3d"
            layout = "channels_last" if channels_last else "contiguous"
            dtype = rng.choice(["float16", "bfloat16", "float32"])
            name = f"{'x'.join(map(str, shape))} {layout} {dtype}, {', '.join(map(str, options.values()))}"
            yield Workload(f"{kind} {name}", kind, op, shape, options, layout, dtype, "")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("drawn", list(draw()), ids=lambda drawn: drawn.name)
def test_held_out(benchmark, pytestconfig, record, drawn, direction):
    record({**measure(benchmark, pytestconfig, drawn, direction), "held out": True})
