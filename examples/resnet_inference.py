"""Runs a pretrained ResNet-18 with its convolutions on tapwise's own CPU kernels, and times it against PyTorch.

Everything else in the network stays PyTorch's, so each convolution runs between PyTorch's operations.
"""

import copy
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from deformable_resnet import MODEL, pretrained
from torch import Tensor, nn

import tapwise as tw
import tapwise.torch
from tapwise.engine.timing import HostClock, Runner, turns

ORDERS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}
TOLERANCE = 1e-4  # of the logits' norm: twenty layers, each within 2e-5


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return tapwise.torch.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def on_tapwise(plain: nn.Module) -> nn.Module:
    model = copy.deepcopy(plain)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.forward = partial(convolve, module)
    return model


def check(name: str, logits: Tensor, expected: Tensor) -> float:
    """The relative error of the logits. Exits unless the predictions are the same."""
    error = float((logits - expected).norm() / expected.norm())
    if not torch.equal(logits.topk(5).indices, expected.topk(5).indices) or not error <= TOLERANCE:
        sys.exit(f"FAILED: the predictions of {name} differ from PyTorch's; the logits are off by {error:.1e}")
    return error


@torch.inference_mode()
def compare(plain: nn.Module, images: Tensor, seconds: float) -> None:
    expected, runners, errors = plain(images), {}, {}
    for library, network in ("PyTorch", plain), ("tapwise", on_tapwise(plain)):
        for order, memory_format in ORDERS.items():
            model = copy.deepcopy(network).to(memory_format=memory_format)
            call = partial(model, images.contiguous(memory_format=memory_format))
            runners[library, order] = runner = Runner([call], partial(tw.options, exclude={"vendor", "naive"}))
            errors[library, order] = check(f"{library}, {order}", runner.once(), expected)
    for runner in turns(list(runners.values()), seconds):
        runner.take_turn(HostClock())

    times = {key: statistics.median(runner.samples) for key, runner in runners.items()}
    best = min(times["PyTorch", order] for order in ORDERS)
    for (library, order), time in times.items():
        error = errors[library, order]
        print(f"  {library}, {order:14} {time * 1e3:7.1f} ms  {best / time:.2f}×  logits off by {error:.0e}")
    print("All have the same top five for each image. Ratios are to PyTorch's better memory order.")


def main(
    weights: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help=f"A local file of timm/{MODEL}'s weights.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Images in a call.")] = 8,
    seconds: Annotated[float, typer.Option(min=0.1, help="Time to spend timing.")] = 8.0,
) -> None:
    plain, photographs = pretrained(weights, "cpu")
    turned = torch.cat([photographs.rot90(quarters, (2, 3)) for quarters in range(4)])
    print(f"{MODEL}, batch {batch}, {torch.get_num_threads()} threads (the first run compiles kernels):")
    compare(plain, turned[torch.arange(batch) % len(turned)].contiguous(), seconds)


if __name__ == "__main__":
    typer.run(main)
