"""What real training programs do around their pools."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import flagpool
from tests.cases import DEVICE, TORCHRUN, assert_ran, operators_of, succeeds

POOLS = [*operators_of("avg_pool3d"), *operators_of("max_pool3d"), *operators_of("adaptive_avg_pool3d")]


def network():
    pools = nn.AvgPool3d(3, 2, 1), nn.MaxPool3d(3, 1, 1), nn.AdaptiveAvgPool3d(3)
    return nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), *pools, nn.Conv3d(2, 1, 3)).to(DEVICE)


def volume():
    """Return an input at which the network's first layer, which has one channel, is a small convolution."""
    return torch.randn(1, 1, *[8 if DEVICE == "cpu" else 24] * 3, device=DEVICE)


def gradients(model, run):
    return torch.autograd.grad(run().float().square().sum(), list(model.parameters()))


def test_training_is_bit_identical_in_deterministic_mode(deterministic):
    start, x = network(), volume()

    def trained():
        model = copy.deepcopy(start)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2 if DEVICE == "cpu" else 20):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        return list(model.parameters())

    with flagpool.enable():
        first, second = trained(), trained()
    assert_ran(*POOLS)
    assert all(map(torch.equal, first, second))
    assert not any(map(torch.equal, first, start.parameters()))
    if DEVICE == "cuda":
        with pytest.raises(RuntimeError, match="deterministic"):
            trained()


def test_activation_checkpointing():
    model, x = network().double(), volume().double()
    with flagpool.enable():
        ours = gradients(model, lambda: checkpoint(model, x, use_reentrant=False))
    assert_ran(*POOLS)
    torch.testing.assert_close(ours, gradients(model, lambda: model(x)))


@pytest.mark.gpu
def test_autocast():
    model, x = network(), volume()
    with torch.autocast("cuda", torch.bfloat16):
        with flagpool.enable():
            ours = gradients(model, lambda: model(x))
        assert_ran(*POOLS)
        torch.testing.assert_close(ours, gradients(model, lambda: model(x)), rtol=0.05, atol=0.01)


def test_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    a, b = volume(), volume()
    with flagpool.enable():
        tagged, pair = F.avg_pool3d(a.as_subclass(Tagged), 2), F.avg_pool3d(TwoTensor(a, b), 2)
        means = F.adaptive_avg_pool3d(TwoTensor(a, b), 1)
    assert_ran("avg_pool3d")
    assert type(tagged) is Tagged
    expected = F.avg_pool3d(a, 2), F.avg_pool3d(b, 2), F.adaptive_avg_pool3d(b, 1)
    torch.testing.assert_close((tagged.as_subclass(torch.Tensor), pair.b, means.b), expected)


class PoolingDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return F.avg_pool3d(torch.full((1, 4, 4, 4), float(index)), 2)


def test_forked_data_loader_workers():
    with flagpool.enable():
        F.avg_pool3d(volume(), 2)
        loader = torch.utils.data.DataLoader(PoolingDataset(), num_workers=2, multiprocessing_context="fork")
        means = [F.avg_pool3d(batch.to(DEVICE), 2).item() for batch in loader]
    assert_ran("avg_pool3d")
    assert means == [0, 1, 2, 3]


@pytest.mark.gpu
def test_graph_capture_as_the_first_call_of_a_process(tmp_path):
    program = """
import torch, flagpool, torch.nn.functional as F
def step(x):
    y = F.avg_pool3d(x.requires_grad_(), 9, 1, 4)
    return y, torch.autograd.grad(y, x, y)[0]
x, graph = torch.zeros(1, 2, 20, 20, 20, device="cuda"), torch.cuda.CUDAGraph()
with flagpool.enable(), torch.cuda.graph(graph):
    results = step(x.detach())
x.normal_()
graph.replay()
torch.testing.assert_close(results, step(x))
print([calls.ran for calls in flagpool.report().values()])
"""
    assert succeeds("-c", program, TRITON_CACHE_DIR=str(tmp_path)) == "[1, 1]\n"


@pytest.mark.gpu
def test_side_stream():
    x, stream = volume().zero_(), torch.cuda.Stream()
    with flagpool.enable():
        F.avg_pool3d(x, 2)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # a pool on any other stream would still see zeros
            y = F.avg_pool3d(x.fill_(1), 2)
    stream.synchronize()
    assert_ran("avg_pool3d")
    assert y.min() == 1


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu():
    x = volume().to("cuda:1").requires_grad_()
    with flagpool.enable():
        y = F.avg_pool3d(x, 2)
        y.sum().backward()
    assert_ran(*operators_of("avg_pool3d"))
    assert (y.device, torch.cuda.current_device(), x.grad.unique().item()) == (x.device, 0, 0.125)
    torch.testing.assert_close(y, F.avg_pool3d(x, 2))


@pytest.mark.gpu
def test_ddp_with_a_shared_cold_cache(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, sys, torch, torch.distributed as dist, flagpool
from tests.torch.test_programs import gradients, network, volume
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(os.environ["RANK"]), world_size=2)
torch.manual_seed(0)
model, volumes = network().double(), torch.cat([volume(), volume()]).double()
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(volumes[dist.get_rank(), None]).square().sum().backward()
with flagpool.disable():
    expected = gradients(model, lambda: model(volumes))
torch.testing.assert_close([2 * p.grad for p in model.parameters()], expected, rtol=1e-5, atol=1e-7)
pools = [calls for name, calls in flagpool.report().items() if "pool" in name]
sys.stdout.write(f"{[(calls.ran, calls.handed_back.total()) for calls in pools]}\\n")
dist.destroy_process_group()
""")
    program = ["-m", "flagpool", "run", tmp_path / "train.py", tmp_path / "store"]
    output = succeeds(*TORCHRUN, *program, TRITON_CACHE_DIR=str(tmp_path / "cache"), GLOO_SOCKET_IFNAME="lo")
    assert output.splitlines().count(str([(1, 0)] * len(POOLS))) == 2, output


@pytest.mark.gpu
def test_running_out_of_memory_leaves_flagpool_usable():
    x = volume()
    with flagpool.enable():
        with pytest.raises(torch.OutOfMemoryError):
            F.adaptive_avg_pool3d(x, 4096)
        y = F.adaptive_avg_pool3d(x, 3)
    assert_ran("_adaptive_avg_pool3d")
    torch.testing.assert_close(y, F.adaptive_avg_pool3d(x, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_no_memory_beyond_the_result(memory_format):
    x = torch.randn(2, 16, 32, 32, 32, device="cuda").to(memory_format=memory_format)
    gc.collect()  # an earlier test's tensors, freed during the call, would hide what it allocates
    with flagpool.enable():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = F.avg_pool3d(x, 3, 2, 1)
    assert_ran("avg_pool3d")
    assert torch.cuda.max_memory_allocated() - before == y.nbytes


@pytest.mark.gpu
def test_a_max_pool_with_no_gradient_allocates_only_its_values():
    x = torch.randn(2, 16, 32, 64, 64, device="cuda", dtype=torch.float16)
    gc.collect()
    with flagpool.enable():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = F.max_pool3d(x, 3, 1, 1)
    assert_ran("max_pool3d_with_indices")
    assert torch.cuda.max_memory_allocated() - before == y.nbytes
