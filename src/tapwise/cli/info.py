"""`tapwise info`."""

import os
import platform

from tapwise import environment
from tapwise.arrays import devices, samples
from tapwise.backends import catalogue
from tapwise.bench import machine
from tapwise.cli import terminal
from tapwise.engine import cache, options


def info() -> None:
    """Show the devices, back ends, versions and cache folder, for a bug report."""
    from tapwise.backends.cpu.isa import host  # only here, as it loads LLVM

    with terminal.clean_errors():
        gpus = [f"cuda:{index}" for index in range(devices.gpu_count())]
        vectors = f"{host().name}, {8 * host().isa.vector_bytes}-bit vectors"
        has_torch, has_triton = map(samples.is_installed, ("torch", "triton"))
        backends = {"reference": True, "cpu": True, "gpu": bool(gpus) and has_triton, "vendor": has_torch}
        facts = {
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "versions": ", ".join(map(" ".join, machine.versions().items())),
            "back ends": ", ".join(name if usable else f"{name} (unavailable)" for name, usable in backends.items()),
            "cpu": f"{devices.model('cpu')}; {vectors}; {environment.thread_count()} threads",
            **{gpu: _describe_gpu(gpu) for gpu in gpus},
            **({"install()": _describe_routes(["cpu", *gpus])} if has_torch else {}),
            "cache folder": f"{environment.cache_dir()} ({len(cache.entries())} tuning results)",
            "options": str(options.current()),
            **{name: value for name, value in sorted(os.environ.items()) if name.startswith("TAPWISE_")},
        }
    width = max(map(len, facts))
    for name, fact in facts.items():
        terminal.console().print(f"{name:{width}}  {fact}", soft_wrap=True)


def _describe_routes(names: list[str]) -> str:
    from tapwise.torch.platform import obstacle  # only here, as it loads PyTorch

    return "; ".join(f"leaves {name} alone, as {why}" if (why := obstacle(name)) else f"takes {name}" for name in names)


def _describe_gpu(device: str) -> str:
    target = catalogue.target_for(device)
    memory = f"{devices.capacity(device) / 2**30:.0f} GiB"
    return f"{devices.model(device)}; {target.arch}; {target.workers} multiprocessors; {memory}"
