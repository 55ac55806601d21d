"""What the routes share: taking a kernel's place, and deciding whether the original must run after all."""

import contextlib
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tapwise.arrays import torch_private
from tapwise.engine.options import current
from tapwise.errors import ArgumentError, NoAlgorithmError
from tapwise.torch.platform import obstacle
from tapwise.torch.routing import tally


@contextlib.contextmanager
def overriding(operator: str, keys: Sequence[str], kernel: Callable[..., Any]) -> Iterator[None]:
    """Puts `kernel(original, keyset, *arguments)` into the dispatcher. `original` takes the arguments after it."""
    with torch_private.scoped_library(operator.partition("::")[0], "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # PyTorch's, that a kernel is being overridden
            for key in keys:
                if torch_private.has_kernel(operator, key):
                    original = torch.library.get_kernel(operator, key).call_boxed
                    library.impl(operator, partial(kernel, original), key, with_keyset=True, allow_override=True)
        yield


def attempt(name: str, x: Tensor, function: Callable[..., Any], /, *arguments: Any) -> Any:
    """`function(*arguments)`, or None if tapwise cannot take this call on `x`, which is then counted as untouched.

    So a wrong call raises the original's error. Only a refusal that the user's own options caused is passed on.
    """
    if (reason := obstacle(x.device)) is None:
        try:
            return function(*arguments)
        except ArgumentError as error:
            reason = str(error)
        except NoAlgorithmError as error:
            options = current()
            if options.algorithm or options.require or options.exclude or options.workspace_limit is not None:
                raise
            reason = " ".join(str(error).split())
    leave(name, x, reason)
    return None


def attempt_above_autograd(name: str, x: Tensor, function: Callable[..., Any], /, *arguments: Any) -> Any:
    """`attempt`, for a route that transforms and tracers reach before they have unwrapped their tensors."""
    if torch_private.within_torch_func():
        reason = "the call is within a transform of torch.func"
    elif torch_private.is_jit_tracing():
        reason = "TorchScript is tracing the call"
    elif torch_private.dispatch_modes() and not (x.is_floating_point() and torch_private.is_ordinary(x)):
        reason = "a tracer passed something other than a dense tensor of floats"
    else:
        return attempt(name, x, function, *arguments)
    leave(name, x, reason)
    return None


def leave(name: str, x: Tensor, reason: str) -> None:
    shape = "nested" if x.is_nested else "traced" if torch_private.is_jit_tracing() else "x".join(map(str, x.shape))
    tally.count_untouched(f"{name} x={shape} {str(x.dtype).removeprefix('torch.')} {x.device}", reason)


def load(module: str) -> bool:
    """Imports a module of another library, if that is present, so that it does not matter who imports it first."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        return False
    try:
        importlib.import_module(module)
    except Exception as error:  # a compiled extension that is missing, or was built for another PyTorch
        warnings.warn(f"tapwise leaves {package} alone, as importing {module} fails: {error!r}", stacklevel=2)
        return False
    return True
