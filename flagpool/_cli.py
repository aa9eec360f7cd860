"""The commands `flagpool check` and `flagpool run`."""

import argparse
import importlib.metadata
import os
import runpy
import sys
from collections.abc import Sequence

from flagpool._check import check
from flagpool._whole_program import start_here_and_in_children

_TAKE_A_VALUE = ("--include", "--exclude")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flagpool", description="PyTorch's pooling at the speed of memory.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare a few pooling layers with and without flagpool")
    run = commands.add_parser(
        "run",
        help="run a Python program, and its children, with flagpool enabled",
        usage="flagpool run [OPTIONS] (script.py | -m module) [ARGS ...]",
    )
    run.add_argument("--report", action="store_true", help="print each process's report to stderr at exit")
    run.add_argument("--compare", action="store_true", help="at exit, time the program's pooling calls both ways")
    for flag, verb in zip(_TAKE_A_VALUE, ("take only", "leave out"), strict=True):
        run.add_argument(flag, action="extend", type=_names, metavar="NAMES", help=f"{verb} these, comma-separated")
    run.add_argument("--keep-layout", action="store_true", help="keep channels-last through the 3D pools")
    run.add_argument("--no-wait", action="store_true", help="use PyTorch's kernels while flagpool's compile")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")

    # argparse would act on a "--" among the program's own arguments, so it never sees them.
    words = list(sys.argv[1:] if argv is None else argv)
    own = next(
        (i for i in range(1, len(words)) if words[i][:1] != "-" and not _takes_a_value(words[i - 1])), len(words)
    )
    options, program = parser.parse_args(words[:own] if words[:1] == ["run"] else words), words[own:]
    if options.command == "check":
        return check()
    if not program:
        run.error("name a script, or a module after -m")
    if options.module is None and not os.path.exists(program[0]):
        run.error(f"can't open file {program[0]!r}")
    arguments = {name: getattr(options, name) for name in ("include", "exclude", "keep_layout")}
    try:
        start_here_and_in_children({**arguments, "wait": not options.no_wait}, options.report, options.compare)
    except ValueError as error:
        run.error(str(error))
    if not importlib.metadata.entry_points(group="torch.backends", name="flagpool"):
        print("flagpool is not installed, so it reaches only the child processes that import it", file=sys.stderr)
    _run(program, is_module=options.module is not None)
    return 0


def _names(listed: str) -> list[str]:
    return listed.split(",")


def _takes_a_value(word: str) -> bool:
    return len(word) > 2 and any(flag.startswith(word) for flag in _TAKE_A_VALUE)  # argparse allows any prefix


def _run(program: list[str], is_module: bool) -> None:
    """Gives the program the `sys.argv`, `sys.path` and `__main__` that python would."""
    sys.argv = program
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")
