"""Makes a pretrained ResNet-18 deformable, classifies a photograph, and fine-tunes it on torchvision and on tapwise."""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import skimage.data
import timm
import torch
import torchvision
import typer
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torch import Tensor, nn

import tapwise.torch

MODEL = "resnet18.a1_in1k"
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut")  # these ship inside scikit-image
LIBRARIES = {"torchvision": torchvision.ops.deform_conv2d, "tapwise": tapwise.torch.deform_conv2d}
LOSS_TOLERANCE = 0.02  # of the first loss: the libraries round differently, and training amplifies that


class Deformable(nn.Module):
    """A convolution with a branch that predicts its offsets and mask. The branch starts at zero, changing nothing."""

    def __init__(self, conv: nn.Conv2d, deform_conv2d: Callable[..., Tensor]) -> None:
        super().__init__()
        self.conv, self.deform_conv2d = conv, deform_conv2d
        self.branch = nn.Conv2d(conv.in_channels, 27, 3, conv.stride, conv.padding, device=conv.weight.device)
        nn.init.zeros_(self.branch.weight)
        nn.init.zeros_(self.branch.bias)
        self.largest_offset = torch.zeros(())

    def forward(self, x: Tensor) -> Tensor:
        offset, logits = self.branch(x).split([18, 9], dim=1)
        self.largest_offset = offset.detach().abs().max()
        conv = self.conv
        return self.deform_conv2d(
            x, offset, conv.weight, conv.bias, conv.stride, conv.padding, mask=2 * logits.sigmoid()
        )


def make_deformable(plain: nn.Module, deform_conv2d: Callable[..., Tensor]) -> nn.Module:
    model = copy.deepcopy(plain)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            model.set_submodule(name, Deformable(module, deform_conv2d))
    return model


@torch.no_grad()
def compare_top_five(plain: nn.Module, photograph: Tensor) -> None:
    deformable = make_deformable(plain, tapwise.torch.deform_conv2d)
    expected, actual = (model(photograph[None])[0].softmax(0).topk(5) for model in (plain, deformable))
    describe = ImageNetInfo().index_to_description
    print(f"  {'plain':40}deformable, on tapwise")
    for rank in range(5):
        cells = (f"{top.values[rank]:6.2%} {describe(int(top.indices[rank]))[:31]:33}" for top in (expected, actual))
        print("  " + "".join(cells).rstrip())
    if not torch.equal(expected.indices, actual.indices):
        sys.exit("FAILED: the deformable network's top five differ from the plain network's")


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds of a step. Batch statistics stay frozen, as in detection recipes."""
    optimizer = torch.optim.SGD(model.parameters(), lr=5e-6, momentum=0.9)
    losses, seconds = [], []
    for step in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # waits for a GPU
        seconds.append(time.perf_counter() - start)
        moved = max(layer.largest_offset for layer in model.modules() if isinstance(layer, Deformable))
        print(f"  step {step + 1}: loss {losses[-1]:.4f}, offsets up to {moved:.4f} pixels, {seconds[-1]:.3f} s")
    return losses, statistics.median(seconds[1:])  # the first step compiles or loads kernels


def pretrained(weights: Path | None, device: str) -> tuple[nn.Module, Tensor]:
    """The network, and a batch of the photographs as it takes them."""
    source = {"file": str(weights)} if weights else None
    model = timm.create_model(MODEL, pretrained=True, pretrained_cfg_overlay=source).eval().to(device)
    prepare = create_transform(**resolve_model_data_config(model))
    photographs = torch.stack([prepare(Image.fromarray(getattr(skimage.data, name)())) for name in PHOTOGRAPHS])
    return model, photographs.to(device)


def main(
    weights: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help=f"A local file of timm/{MODEL}'s weights.")
    ] = None,
    steps: Annotated[int, typer.Option(min=2, help="Training steps on each library.")] = 4,
    batch: Annotated[int | None, typer.Option(min=1, help="Images in a step: 64 on a GPU and 4 on a CPU.")] = None,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch = batch or (64 if device == "cuda" else len(PHOTOGRAPHS))
    torch.backends.cudnn.allow_tf32 = False  # so that the plain network is as exact as the deformable one
    plain, photographs = pretrained(weights, device)

    print(f"{MODEL} on {device}, classifying scikit-image's cat (the first run compiles kernels):")
    compare_top_five(plain, photographs[0])

    # The task: give each photograph, turned on its side, the class that the plain network gives it upright.
    upright = photographs[torch.arange(batch) % len(photographs)]
    with torch.no_grad():
        images, labels = upright.rot90(1, (2, 3)).contiguous(), plain(upright).argmax(1)
    losses, seconds = {}, {}
    for name, deform_conv2d in LIBRARIES.items():
        print(f"\nFine-tuning on {name}, {batch} turned photographs a step:")
        losses[name], seconds[name] = train(make_deformable(plain, deform_conv2d), images, labels, steps)

    print()
    for name in LIBRARIES:
        print(f"{name:12} final loss {losses[name][-1]:.4f}, {seconds[name]:.3f} s a step")
    print(f"The whole network trains {seconds['torchvision'] / seconds['tapwise']:.1f}× as fast on tapwise.")
    theirs, ours = torch.tensor([losses["torchvision"], losses["tapwise"]])
    if not (ours - theirs).abs().max() <= LOSS_TOLERANCE * theirs[0]:
        sys.exit("FAILED: the losses on the two libraries differ")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    typer.run(main)
