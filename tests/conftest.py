import pytest
import torch

import flagpool
from flagpool._runtime.history import History
from flagpool._runtime.native.layout import SHARED
from flagpool._runtime.runner import RUNTIME
from flagpool._schedule.reuse import Planner
from flagpool._torch.registration import REGISTRY
from tests import cases, routes


@pytest.fixture(autouse=True)
def _clean_slate(request, monkeypatch):
    torch.manual_seed(0)
    flagpool.report(reset=True)
    monkeypatch.setattr(cases, "REFERENCE", request.config.getoption("--ref"))
    has_own_choices = request.node.get_closest_marker("own_choices")
    monkeypatch.setattr(RUNTIME.policy, "saves_time_on", (cases.DEVICE,) if has_own_choices else ())
    if has_own_choices:
        RUNTIME.ledger.clear()
        RUNTIME.policy.history, RUNTIME.policy.planner, SHARED.early_count = History(), Planner(), 0
    yield
    left_on = flagpool.is_enabled()
    flagpool.disable()
    if any(group.device_type != cases.DEVICE for group in REGISTRY.groups.values()):
        routes.unregister()  # `planning_only` takes CPU tensors, at a key that they share with a GPU's
    assert not left_on


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["python", "native"])
def route(request):
    with routes.through(request.param):
        yield request.param


@pytest.fixture
def native():
    with routes.through("native"):
        yield


@pytest.fixture
def without_replay():
    with routes.through("python"):
        yield
