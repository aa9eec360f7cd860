"""Holds short programs on unmodified libraries. `seq 24 | python -m benchmark.programs NAME` times one.

It runs the program as a user would, in a process in which FLAGPOOL_ENABLE may have switched flagpool on.
"""

import random
import sys
import time

import torch
import torch.nn.functional as F

import flagpool  # noqa: F401 (it reads FLAGPOOL_ENABLE, even in a checkout that is not installed)


def rand(*shape):
    return torch.rand(shape, device="cuda")


def training(model, x):
    optimizer = torch.optim.AdamW(model.cuda().parameters(), 1e-4, fused=True)

    def step(rng):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def image_metrics(draw_size):
    from torchmetrics.functional import image

    def step(rng):
        clean = rand(1, 3, *draw_size(rng))
        noisy = (clean + 0.1 * torch.rand_like(clean) - 0.05).clamp(0, 1)
        image.structural_similarity_index_measure(noisy, clean, data_range=1.0).item()
        image.multiscale_structural_similarity_index_measure(noisy, clean, data_range=1.0).item()
        image.visual_information_fidelity(noisy * 255, clean * 255).item()
        image.universal_image_quality_index(noisy, clean).item()

    return step


def registration():
    from monai.losses import BendingEnergyLoss, LocalNormalizedCrossCorrelationLoss
    from monai.networks.blocks import Warp

    sides = 160, 192, 160
    fixed, moving = rand(1, 1, *sides), rand(1, 1, *sides)
    field = torch.zeros(1, 3, *[side // 2 for side in sides], device="cuda", requires_grad=True)
    warp, ncc, optimizer = Warp(), LocalNormalizedCrossCorrelationLoss(3, 9).cuda(), torch.optim.Adam([field], 0.1)

    def step(rng):
        optimizer.zero_grad()
        full = F.interpolate(field, sides, mode="trilinear")
        (ncc(warp(moving, full), fixed) + BendingEnergyLoss()(full)).backward()
        optimizer.step()

    return step


def vocoder():
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as omni

    config = omni.Qwen2_5OmniBigVGANConfig(upsample_initial_channel=1536)
    model = omni.Qwen2_5OmniToken2WavBigVGANModel(config).cuda().eval()
    return torch.no_grad()(lambda rng: model(rand(1, 80, rng.randrange(500, 1500))))


def video(name, batch):
    from torchvision.models import get_model

    return training(get_model(name), rand(batch, 3, 16, 224, 224))


PROGRAMS = {
    "torchmetrics' image metrics, one size": lambda: image_metrics(lambda rng: (768, 1024)),
    "torchmetrics' image metrics, varying sizes": lambda: image_metrics(lambda rng: (rng.randrange(560, 900), 1024)),
    "MONAI's registration": registration,
    "Qwen2.5-Omni's vocoder, varying lengths": vocoder,
    "S3D training": lambda: video("s3d", 16),
    "MViT-v2-S training": lambda: video("mvit_v2_s", 8),
}


def main(name):
    """Print an empty line when ready. Then run a step for each line that comes in, and print its seconds."""
    step = PROGRAMS[name]()
    print(flush=True)
    for number, _ in enumerate(sys.stdin):
        start = time.perf_counter()
        step(random.Random(number))
        torch.cuda.synchronize()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
