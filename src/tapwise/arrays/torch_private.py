"""Every use of a private part of PyTorch. Each has no public form, or one too slow to call at every launch."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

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
#: How many dispatch modes are active. Every tracer but TorchScript's works through them.
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
#: A context in which operators skip their autograd kernels.
below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowAutograd

#: `torch.jit.is_tracing()`.
is_jit_tracing: Callable[[], bool] = _C._is_tracing
#: Whether a transform of `torch.func` is active.
within_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active
#: A context that gives a `torch.library.Library`, and takes its kernels out of the dispatcher at the end.
scoped_library: Callable[[str, str], AbstractContextManager[Any]] = torch.library._scoped_library

_Key = _C.DispatchKey
# No tensor has this key, so excluding it only marks the thread. Dispatch modes exclude those above Python's.
_MARK = _C._dispatch_key_parse("CustomRNGKeyId")
_ABOVE_KERNELS = _Key.AutogradFunctionality, _Key.ADInplaceOrView, _Key.AutocastCPU, _Key.AutocastCUDA
#: A context like `torch.no_grad()` with autocast off, in which no result is tracked as a view and
#: `install()` reroutes nothing.
plain_dispatch: Callable[[], AbstractContextManager[None]] = functools.partial(
    _C._ExcludeDispatchKeyGuard, functools.reduce(operator.or_, map(_C.DispatchKeySet, (*_ABOVE_KERNELS, _MARK)))
)
is_plain_dispatch: Callable[[], bool] = functools.partial(_C._dispatch_tls_is_dispatch_key_excluded, _MARK)


def through_dispatcher() -> AbstractContextManager[Any]:
    """A context in which `dispatch_modes` is not 0, so that tapwise calls its registered operators."""
    from torch.utils._python_dispatch import BaseTorchDispatchMode

    return BaseTorchDispatchMode()


def has_kernel(operator: str, key: str) -> bool:
    """Whether `torch.library.get_kernel` has one to give."""
    return bool(_C._dispatch_has_kernel(operator) and _C._dispatch_has_computed_kernel_for_dispatch_key(operator, key))


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor or a tracer's stand-in for one, not a subclass that implements operators itself."""
    from torch._subclasses import fake_tensor, functional_tensor

    is_stand_in = isinstance(tensor, fake_tensor.FakeTensor | functional_tensor.FunctionalTensor)
    is_plain = is_stand_in or not _C._dispatch_keys(tensor).has(_Key.Python)
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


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


def never_compile[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """`torch.compiler.disable` for a function that breaks the graph, without a wrapper or the compiler's import."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def forward_mode_active() -> bool:
    """Whether this is within `torch.autograd.forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0
