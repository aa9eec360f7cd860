import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import shutil

import pytest
import torch

from flagpool import _check
from flagpool._cli import main
from flagpool._ops import pools
from tests.cases import DEVICE, ROOT, TORCHRUN, instrumented, python, succeeds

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


@pytest.fixture
def installed(tmp_path):
    """Return an environment in which `import torch` finds flagpool's entry point, even in a mere checkout."""
    if importlib.metadata.entry_points(group="torch.backends", name="flagpool"):
        return {}
    site = tmp_path / "site"
    shutil.copytree(ROOT / "flagpool" / "_autostart", site / "_flagpool_autostart")
    (site / "flagpool-0.dist-info").mkdir()
    (site / "flagpool-0.dist-info" / "METADATA").write_text("Name: flagpool\nVersion: 0\n")
    (site / "flagpool-0.dist-info" / "entry_points.txt").write_text(
        "[torch.backends]\nflagpool = _flagpool_autostart:start\n"
    )
    return {"PYTHONPATH": f"{ROOT}:{site}"}


def reports(done):
    """Return the rows of each process that printed some, by its label."""
    assert done.returncode == 0, done.stderr
    found = re.findall(r"flagpool in (process .*):\noperator .*\n((?:\w+ +\d+ +\d+.*\n)+)", done.stderr)
    return {label: [row.split() for row in rows.splitlines()] for label, rows in found}


RUN = ["-m", "flagpool", "run"]
RAN_ONCE = [["avg_pool3d", "1", "0"]]


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.sampled(2)
def test_run_keeps_argv_main_and_exit_status(folder, as_module):
    program = ["-m", "program"] if as_module else [folder / "program.py"]
    arguments = ["3", "--report", "-m", "--", "-h"]
    done = python("-m", "flagpool", "run", "--report", *program, *arguments, cwd=folder if as_module else folder.parent)
    assert (done.returncode, done.stdout) == (3, f"__main__ True {arguments}\n"), done.stderr
    assert done.stderr.splitlines()[-1].split() == ["avg_pool3d", "1", "0"]


def test_run_is_python(tmp_path):
    (tmp_path / "train.py").write_text("""
import atexit, os, pickle, sys
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
print("torch" in sys.modules, __file__, __spec__, sys.path[0], sys.argv, sys.flags.optimize, sys.warnoptions)
import torch
class Model: ...
atexit.register(lambda: print(len(pickle.dumps(Model())), torch.get_num_threads()))
raise KeyError
""")
    plain, ours = (python("-O", "-W", "ignore", *words, "train.py", "-x", cwd=tmp_path) for words in ([], RUN))
    assert (ours.stdout, ours.stderr, ours.returncode) == (plain.stdout, plain.stderr, 1)


@pytest.mark.parametrize("launcher", [RUN, ["flagpool", "run"]], ids=["as a module", "as a script"])
def test_the_launcher_imports_no_torch(launcher, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/flagpool").write_text("from flagpool._cli import main; main()")
    (tmp_path / "bin/torch.py").write_text("raise SystemExit('the launcher imported torch')")
    (tmp_path / "train.py").write_text("print('ran')")
    assert succeeds(*launcher, "--exclude", "conv2d", "../train.py", cwd=tmp_path / "bin") == "ran\n"


def test_run_reaches_the_workers_of_torchrun(folder):
    found = reports(python("-m", "flagpool", "run", "--report", *TORCHRUN, "program.py", "0", cwd=folder))
    assert {label.split(", ")[1]: rows for label, rows in found.items()} == {"rank 0": RAN_ONCE, "rank 1": RAN_ONCE}


def test_run_reaches_children_with_its_options(tmp_path):
    (tmp_path / "parent.py").write_text(f"""
import torch, torch.multiprocessing as mp, torch.nn.functional as F
def child(rank):
    x = torch.ones(1, 2, 4, 4, 4, device="{DEVICE}").to(memory_format=torch.channels_last_3d)
    F.max_pool3d(x, 2), F.adaptive_max_pool3d(x, 2)
    assert not F.avg_pool3d(x, 2).is_contiguous()
if __name__ == "__main__":
    mp.start_processes(child, start_method="fork")
    mp.spawn(child)
    child(0)
""")
    options = "--report", "--include", "avg_pool3d,max_pool3d", "--exclude=max_pool3d", "--keep-layout"
    found = reports(python("-m", "flagpool", "run", *options, "parent.py", cwd=tmp_path))
    assert list(found.values()) == [RAN_ONCE] * 3


def test_run_reaches_every_rank_under_lightning(tmp_path):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("needs lightning")
    (tmp_path / "train.py").write_text(f"""
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        return (torch.nn.functional.avg_pool3d(batch.to("{DEVICE}"), 2).cpu() * self.weight).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1, 2, 2, 2)))
torch.distributed.destroy_process_group()  # or a thread of gloo can abort the process while Python exits
""")
    done = python("-m", "flagpool", "run", "--report", "train.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert list(reports(done).values()) == [RAN_ONCE] * 2


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"FLAGPOOL_ENABLE": "1"}, "True True"),
        ({"FLAGPOOL_ENABLE": "1", "FLAGPOOL_DISABLE": "1"}, "False False"),
        ({"FLAGPOOL_ENABLE": "1", "_FLAGPOOL_RUN": "not JSON"}, "False False"),
        ({"FLAGPOOL_ENABLE": "0"}, "False False"),
        ({}, "False False"),
    ],
    ids=["set", "disabled", "broken", "off", "unset"],
)
@pytest.mark.sampled(3)
def test_the_environment_variable_needs_no_launcher(tmp_path, installed, environment, expected):
    program = "import sys, torch; it = sys.modules.get('flagpool'); print(bool(it), bool(it) and it.is_enabled())"
    assert succeeds("-c", program, cwd=tmp_path, **environment, **installed) == expected + "\n"


def test_run_compares_at_exit_after_ctrl_c_too(tmp_path):
    (tmp_path / "train.py").write_text(f"""
import signal, torch
for _ in range(3):
    torch.nn.functional.avg_pool3d(torch.ones(1, 2, 2, 2, device="{DEVICE}"), 2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
signal.raise_signal(signal.SIGINT)
""")
    done = python("-m", "flagpool", "run", "--compare", "train.py", cwd=tmp_path)
    assert "KeyboardInterrupt" in done.stderr
    assert re.search(r"avg_pool3d +1x2x2x2 +contiguous +float32 +2x2x2 +3", done.stderr), done.stderr
    assert ("flagpool saves the GPU" if DEVICE == "cuda" else "Nothing was timed") in done.stderr


def test_run_names_an_unknown_function(folder, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit):
        main(["run", "--exclude", "avgpool", str(folder / "program.py")])
    assert "unknown functions ['avgpool']" in capsys.readouterr().err


def test_run_names_a_missing_script():
    done = python("-m", "flagpool", "run", "missing.py")
    assert (done.returncode, "missing.py'" in done.stderr) == (2, True)


def test_check_passes_and_says_where_it_ran():
    output = succeeds("-m", "flagpool", "check", **({} if torch.cuda.is_available() else {"TRITON_INTERPRET": None}))
    assert output.endswith("OK\n")
    assert ("library is in use" in output) == (DEVICE == "cuda" and os.environ.get("FLAGPOOL_NATIVE") != "0")
    assert ("interpreter" if DEVICE == "cpu" else "speed-up") in output


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    problem = pools._problem
    monkeypatch.setattr(pools, "_problem", lambda *args: dataclasses.replace(problem(*args), divisor=7))
    monkeypatch.setattr(_check, "_LAYERS", _check._LAYERS[:1])
    with instrumented():
        assert _check.check() == 1
    assert "MISMATCH" in capsys.readouterr().out
