"""Defines the networks with depthwise layers whose training steps are timed. Their layers are torch's own."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class _Bottleneck(nn.Module):
    def __init__(self, given, width, stride):
        super().__init__()
        inner, strides = int(width * 2.25), (1, stride, stride)
        self.body = nn.Sequential(
            *(nn.Conv3d(given, inner, 1, bias=False), nn.BatchNorm3d(inner), nn.ReLU()),
            *(nn.Conv3d(inner, inner, 3, strides, 1, groups=inner, bias=False), nn.BatchNorm3d(inner), nn.SiLU()),
            *(nn.Conv3d(inner, width, 1, bias=False), nn.BatchNorm3d(width)),
        )
        self.skip = nn.Conv3d(given, width, 1, strides, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def x3d(stages=((24, 3), (48, 5), (96, 11), (192, 7)), stem=24):
    """Return an X3D without squeeze-and-excitation. Each stage is a width and a depth; the defaults are X3D-M's."""
    layers = [
        nn.Conv3d(3, stem, (1, 3, 3), (1, 2, 2), (0, 1, 1)),
        nn.Conv3d(stem, stem, (5, 1, 1), 1, (2, 0, 0), groups=stem),
    ]
    given = stem
    for width, depth in stages:
        layers += [_Bottleneck(given, width, 2), *[_Bottleneck(width, width, 1) for _ in range(depth - 1)]]
        given = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1))


def _mednext(side):
    return importlib.import_module("monai.networks.nets.mednext").create_mednext("S", kernel_size=side)


def _torchvision(name):
    return importlib.import_module("torchvision").models.get_model(name)


class Network(NamedTuple):
    """A model, and the shape and memory format of its input."""

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    is_channels_last: bool = False
    is_compiled: bool = False

    def step(self):
        """Return a function that runs its forward and backward, in bfloat16 autocast."""
        torch.backends.cudnn.benchmark, layout = True, torch.contiguous_format
        if self.is_channels_last:
            layout = torch.channels_last if len(self.shape) == 4 else torch.channels_last_3d
        model = self.make().to("cuda", memory_format=layout)
        x, parameters = torch.rand(self.shape, device="cuda").to(memory_format=layout), list(model.parameters())
        model = torch.compile(model) if self.is_compiled else model

        def step():
            with torch.autocast("cuda", torch.bfloat16):
                y = model(x)
            torch.autograd.grad(y.float().square().mean(), parameters, allow_unused=True)

        return step


_CUBES, _CLIPS, _PHOTOS = (2, 1, 128, 128, 128), (16, 3, 16, 224, 224), (128, 3, 224, 224)
_EFFICIENTNET = functools.partial(_torchvision, "efficientnet_b0")
NETWORKS = {
    "X3D-M, channels-last": Network(x3d, _CLIPS, True),
    "X3D-M": Network(x3d, _CLIPS),
    "X3D-M without its pool, compiled": Network(lambda: x3d()[:-1], _CLIPS, is_compiled=True),
    "X3D-M, batch 1": Network(x3d, (1, *_CLIPS[1:])),
    "MedNeXt-S, channels-last": Network(functools.partial(_mednext, 3), _CUBES, True),
    "MedNeXt-S": Network(functools.partial(_mednext, 3), _CUBES),
    "MedNeXt-S 5x5x5": Network(functools.partial(_mednext, 5), _CUBES),
    "MViT-v2-S": Network(functools.partial(_torchvision, "mvit_v2_s"), (4, *_CLIPS[1:])),
    "ConvNeXt-T": Network(functools.partial(_torchvision, "convnext_tiny"), _PHOTOS),
    "EfficientNet-B0": Network(_EFFICIENTNET, _PHOTOS),
    "EfficientNet-B0, channels-last": Network(_EFFICIENTNET, _PHOTOS, True),
    "EfficientNet-B0, batch 8": Network(_EFFICIENTNET, (8, *_PHOTOS[1:])),
}
