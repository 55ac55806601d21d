"""The `models` suite: whole networks after `install()`, against themselves before it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tapwise.arrays.samples import Torch, is_installed
from tapwise.bench import memory
from tapwise.bench.contest import Settings, time_all
from tapwise.bench.machine import Machine
from tapwise.bench.results import Entry, Measurement
from tapwise.bench.workload import STEP
from tapwise.engine.timing import Call, Runner, clock_for
from tapwise.errors import ArgumentError

SUITE = "models"
_CPU_SHARE = 16  # a CPU's batch is this much smaller
#: Of the logits. Some fifty layers each round, and batch statistics amplify that.
_TOLERANCE = {"float32": 2e-3, "float16": 0.1}


class ModelTask(NamedTuple):
    """Channels last, and on a GPU under autocast. A step is a training batch, and a forward pass one image."""

    name: str
    device: str
    pass_name: str

    def __str__(self) -> str:
        return f"{SUITE}, {self.name}, {self.pass_name}"

    @property
    def suite(self) -> str:
        return SUITE

    @property
    def dtype(self) -> str:
        return "float32" if self.device == "cpu" else "float16"

    def contestants(self, settings: Settings) -> list[str]:
        return ["tapwise"]

    def blank(self, machine: Machine | None) -> Measurement:
        return Measurement(SUITE, self.name, "install()", self.name, self.dtype, self.pass_name, _TOLERANCE[self.dtype])

    def contest(self, settings: Settings) -> tuple[list[Entry], list[Entry]]:
        import torch

        call, ours, theirs = self._call(), Entry("tapwise"), Entry("pytorch")
        runners = {Runner([call], _installed): ours, Runner([call]): theirs}
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            logits = []
            for runner in runners:
                torch.manual_seed(0)  # for dropout
                logits.append(runner.once())
            ours.error = Torch().error(logits[0], logits[1], is_rounded=True)
            ours.wrong = None if ours.error <= _TOLERANCE[self.dtype] else "logits"
            for runner, entry in runners.items():
                entry.peak_bytes = memory.peak_bytes(runner.once, self.device)
            time_all(runners, clock_for(self.device), settings.seconds or (4.0 if self.device == "cpu" else 1.0))
        return [ours], [theirs]

    def _call(self) -> Call:
        import torch

        from tapwise.bench.networks import NETWORKS

        torch.manual_seed(0)
        network, trains, on_cpu = NETWORKS[self.name], self.pass_name == STEP, self.device == "cpu"
        batch = max(1, network.batch // (_CPU_SHARE if on_cpu else 1)) if trains else 1
        placement: Any = {"device": self.device, "memory_format": torch.channels_last}
        model = network.build().to(**placement).train(trains)
        images = torch.randn(batch, 3, *network.image).to(**placement)

        def call() -> torch.Tensor:
            with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.float16, enabled=not on_cpu):
                logits: torch.Tensor = model(images).float()
            if trains:
                model.zero_grad()
                logits.logsumexp(1).mean().backward()
            return logits.detach()

        return call


def tasks(device: str, passes: Sequence[str]) -> list[ModelTask]:
    if not is_installed("torchvision"):
        raise ArgumentError(f"the suite {SUITE} needs torchvision; expected the extra 'bench' to be installed")
    from tapwise.bench.networks import NETWORKS

    return [ModelTask(name, device, pass_name) for name in NETWORKS for pass_name in passes]


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    import tapwise.torch

    tapwise.torch.install()
    try:
        yield
    finally:
        tapwise.torch.uninstall()
