"""Every use of a private part of PyTorch. Each replaces a public call that is too slow to make on every launch."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_C: Any = torch._C


def _cuda_only(name: str) -> Any:
    return getattr(_C, name) if torch.backends.cuda.is_built() else None


#: `torch.cuda.current_device()`.
current_device: Callable[[], int] = _cuda_only("_cuda_getDevice")
#: `torch.cuda.current_stream(index).cuda_stream`.
current_stream: Callable[[int], int] = _cuda_only("_cuda_getCurrentRawStream")
#: `torch.backends.cuda.matmul.fp32_precision`, which reflects the older switches too.
matmul_precision: Callable[[], str] = functools.partial(_C._get_fp32_precision_getter, "cuda", "matmul")
#: `torch.are_deterministic_algorithms_enabled()`.
is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
#: `torch.backends.cudnn.conv.fp32_precision`, likewise, and the same of `torch.backends.mkldnn`.
cudnn_precision: Callable[[], str] = functools.partial(_C._get_fp32_precision_getter, "cuda", "conv")
onednn_precision: Callable[[], str] = functools.partial(_C._get_fp32_precision_getter, "mkldnn", "conv")
#: `torch.backends.cudnn.deterministic`.
cudnn_is_deterministic: Callable[[], bool] = _C._get_cudnn_deterministic
#: `torch.is_autocast_enabled(device_type)` for any type of device.
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled

_Key = _C.DispatchKey
_ABOVE_KERNELS = _Key.AutogradFunctionality, _Key.ADInplaceOrView, _Key.AutocastCPU, _Key.AutocastCUDA
#: A context like `torch.no_grad()` with autocast off, in which no result is tracked as a view.
plain_dispatch: Callable[[], AbstractContextManager[None]] = functools.partial(
    _C._ExcludeDispatchKeyGuard, functools.reduce(operator.or_, map(_C.DispatchKeySet, _ABOVE_KERNELS))
)


def onednn_supports(dtype: str) -> bool:
    """Whether oneDNN convolves "float16" or "bfloat16" on this processor. No public call tells."""
    question = {"float16": "_is_mkldnn_fp16_supported", "bfloat16": "_is_mkldnn_bf16_supported"}[dtype]
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, question)())


def convolution_format(x: torch.Tensor, w: torch.Tensor, *settings: Any) -> torch.memory_format:
    """That of `torch.convolution(x, w, None, *settings)`, found as fake tensors find it: without running it."""
    backend = _C._select_conv_backend(x, w, None, *settings)
    if x.ndim == 3:  # PyTorch runs it in 2-D, on a contiguous input
        x, w = x.new_empty((x.shape[0], x.shape[1], 1, x.shape[2])), w.unsqueeze(2)
    memory_format: torch.memory_format = _C._conv_determine_backend_memory_format(x, w, backend)
    return memory_format


def allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, on_gpu: bool) -> Callable[[], Any]:
    """`torch.empty_strided` on the CPU or the current GPU, as compiled graphs call it: in under half the time."""
    guards = _C._dynamo.guards
    return functools.partial(guards._empty_strided_cuda if on_gpu else guards._empty_strided_cpu, shape, strides, dtype)


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the wrapper for `torch.func` that older releases put around it."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, function)  # type: ignore[no-any-return]


def never_compile(function: FunctionT) -> FunctionT:
    """`torch.compiler.disable` for a function that breaks the graph, without a wrapper or the compiler's import."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def forward_mode_active() -> bool:
    """Whether this is within `torch.autograd.forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0
