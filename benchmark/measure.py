"""Checks and times one workload in one direction."""

import math

import torch

import flagpool
from benchmark import peers, timing

DIRECTIONS = ("forward", "backward")


def measure(benchmark, config, workload, direction):
    """Returns a row of results, with times in microseconds."""
    replays, which = config.getoption("--iter"), DIRECTIONS.index(direction)
    bytes_moved, slow_samples = workload.bytes_moved(), timing.THROTTLE.slow_samples
    with torch.cuda.stream(timing.stream()):
        inputs = [workload.input() for _ in range(timing.copies(bytes_moved))]
        y = workload.pool(inputs[0])
        pairs = [(x, torch.randn_like(y)) for x in inputs]
        # Contiguous float32, because stock CUDA is wrong for some channels-last calls and rounds halves badly.
        expected = peers.through_autograd(workload.pool, *(t.float().contiguous() for t in pairs[0]))[which]()
        rounding = max(torch.finfo(y.dtype).eps, 1e-5)

        def captured(implementation, tolerance):
            with implementation(workload) as prepare:
                first = prepare(*pairs[0])[which]
                if not (first() - expected).norm() <= tolerance * expected.norm():
                    return None
                # A slow peer gets fewer copies, which can only help it, so that a replay lasts a millisecond or so.
                most = len(pairs) if implementation is peers.ours else math.ceil(1e-3 / timing.Replay([first])())
                return timing.Replay([first, *(prepare(*pair)[which] for pair in pairs[1:most])])

        flagpool.report(reset=True)
        replay = captured(peers.ours, rounding)
        assert replay, "flagpool's result is wrong"
        assert [bool(calls.ran and not calls.handed_back) for calls in flagpool.report().values()] == [True] * (
            which + 1
        )
        benchmark.pedantic(timing.CLOCK.advance, (replay,), rounds=replays, warmup_rounds=config.getoption("--warmup"))
        del replay
        row = {"flagpool": _us(benchmark.stats.stats.median), "floor": _us(timing.floor(bytes_moved, replays))}

        for name, implementation in {"aten": peers.aten, **peers.chosen(config)}.items():
            try:
                replay = captured(implementation, 0.1)  # loose: a peer may round at every step
                row[name] = _us(replay.median(replays)) if replay else "wrong"
            except (NotImplementedError, ImportError):
                row[name] = "n/a"
            except Exception:  # a peer's compiler can raise anything
                row[name] = "failed"
            replay = None
    if timing.THROTTLE.slow_samples > slow_samples:
        row["throttled samples"] = timing.THROTTLE.slow_samples - slow_samples
    benchmark.extra_info.update(row)
    return {"workload": workload.name, "group": workload.group, "direction": direction, "bytes": bytes_moved, **row}


def _us(seconds):
    return round(seconds * 1e6, 2)
