"""The commands `flagpool check` and `flagpool run`."""

import argparse
import atexit
import os
import runpy
import sys
from collections.abc import Sequence

from flagpool._check import check
from flagpool._report import report
from flagpool._torch.switch import enable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flagpool", description="PyTorch's pooling at the speed of memory.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare a few pooling layers with and without flagpool")
    run = commands.add_parser(
        "run",
        help="run a Python program with flagpool enabled",
        usage="flagpool run [--report] (script.py | -m module) [ARGS ...]",
    )
    run.add_argument("--report", action="store_true", help="print the report to stderr at exit")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")

    # argparse would act on a "--" among the program's own arguments, so it never sees them.
    words = list(sys.argv[1:] if argv is None else argv)
    own = next((i for i, word in enumerate(words) if i > 0 and not word.startswith("-")), len(words))
    options, program = parser.parse_args(words[:own] if words[:1] == ["run"] else words), words[own:]
    if options.command == "check":
        return check()
    if not program:
        run.error("name a script, or a module after -m")
    if options.module is None and not os.path.exists(program[0]):
        run.error(f"can't open file {program[0]!r}")
    if options.report:
        atexit.register(lambda: print(report(), file=sys.stderr))
    _run(program, is_module=options.module is not None)
    return 0


def _run(program: list[str], is_module: bool) -> None:
    """Gives the program the `sys.argv`, `sys.path` and `__main__` that python would."""
    sys.argv = program
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    enable()
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program[0], run_name="__main__")
