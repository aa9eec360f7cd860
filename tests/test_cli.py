import pytest
import torch

from flagpool import _check
from flagpool._ops import contract as _contract
from tests.cases import DEVICE, instrumented, python, succeeds

PROGRAM = f"""
import sys, torch, neighbour
torch.nn.functional.avg_pool3d(torch.ones(1, 2, 2, 2, device="{DEVICE}"), 2)
print(__name__, sys.modules["__main__"].__file__.endswith("program.py"), sys.argv[1:])
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    return tmp_path


@pytest.mark.parametrize("as_module", [False, True])
def test_run_keeps_argv_main_and_exit_status(folder, as_module):
    program = ["-m", "program"] if as_module else [folder / "program.py"]
    arguments = ["3", "--report", "-m", "--", "-h"]
    done = python("-m", "flagpool", "run", "--report", *program, *arguments, cwd=folder if as_module else folder.parent)
    assert (done.returncode, done.stdout) == (3, f"__main__ True {arguments}\n"), done.stderr
    assert done.stderr.splitlines()[-1].split() == ["avg_pool3d", "1", "0"]


def test_run_under_torchrun(folder):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29871"]
    done = python(*launcher, "-m", "flagpool", "run", "--report", "program.py", "0", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("avg_pool3d") == 2


def test_run_names_a_missing_script():
    done = python("-m", "flagpool", "run", "missing.py")
    assert (done.returncode, "can't open file 'missing.py'" in done.stderr) == (2, True)


def test_check_passes_and_says_where_it_ran():
    output = succeeds("-m", "flagpool", "check", **({} if torch.cuda.is_available() else {"TRITON_INTERPRET": None}))
    assert output.endswith("OK\n")
    assert ("interpreter" if DEVICE == "cpu" else "speed-up") in output


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    problem = _contract._problem
    monkeypatch.setattr(_contract, "_problem", lambda *args: problem(*args)._replace(divisor=7))
    monkeypatch.setattr(_check, "_LAYERS", _check._LAYERS[:1])
    with instrumented():
        assert _check.check() == 1
    assert "MISMATCH" in capsys.readouterr().out
