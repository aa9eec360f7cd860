"""MONAI's LocalNormalizedCrossCorrelationLoss with a rectangular kernel, written with pools instead of convolutions.

python -m flagpool run examples/monai_lncc.py   # needs MONAI, to compare with
"""

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer


def local_ncc_loss(pred, target, kernel_size=3, smooth_nr=0.0, smooth_dr=1e-5):
    def box_sum(volume):
        return F.avg_pool3d(volume, kernel_size, stride=1, padding=kernel_size // 2, divisor_override=1)

    pred_sum, target_sum = box_sum(pred), box_sum(target)

    def comoment(a, b, a_sum, b_sum):
        return box_sum(a * b) - a_sum * b_sum / kernel_size**3

    covariance = comoment(pred, target, pred_sum, target_sum)
    pred_variance = comoment(pred, pred, pred_sum, pred_sum).clamp(min=smooth_dr)
    target_variance = comoment(target, target, target_sum, target_sum).clamp(min=smooth_dr)
    return -((covariance.square() + smooth_nr) / (pred_variance * target_variance)).mean()


def volumes(size=(160, 192, 224), device="cuda"):
    target = torch.rand(1, 1, *size, device=device)
    return (target + torch.rand_like(target)).requires_grad_(), target


if __name__ == "__main__":
    from monai.losses import LocalNormalizedCrossCorrelationLoss

    pred, target = volumes() if torch.cuda.is_available() else volumes((16, 16, 16), "cpu")
    monai_loss = LocalNormalizedCrossCorrelationLoss(kernel_size=7).to(pred.device)
    for name, loss in (("MONAI", lambda: monai_loss(pred, target)), ("pools", lambda: local_ncc_loss(pred, target, 7))):
        seconds = Timer("loss().backward()", globals={"loss": loss}).timeit(5).mean
        print(f"{name}  loss {loss().item():.4f}  forward and backward {seconds * 1e3:.1f} ms")
