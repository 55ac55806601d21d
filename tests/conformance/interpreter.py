"""Runs a GPU launch in Triton's interpreter, on host memory."""

import contextlib
import ctypes
import dataclasses
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tapwise.backends.gpu import launch
from tapwise.backends.schedule import View


def interpret(step, frame):
    def argument(value):
        match value:
            case View(spec=spec):
                assert not spec.aligned or value.address(frame) % 16 == 0
                memory = (ctypes.c_char * 16).from_address(value.address(frame))
                return torch.frombuffer(memory, dtype=getattr(torch, "uint8" if spec.dtype == "bool" else spec.dtype))
            case launch.Multiple(number, divisor):
                assert number % divisor == 0
                return number
            case launch.Constant(constant):
                return tl.constexpr(constant)
            case launch.Float64(number):
                return number
            case tuple():
                return launch.retuple(value, [argument(item) for item in value])
        return value

    with np.errstate(all="ignore"), _without_overheads(), _with_boolean_masks():
        step.kernel[step.grid](**{name: argument(value) for name, value in step.arguments.items()})


@contextlib.contextmanager
def _without_overheads():
    """Left alone, the interpreter spends most of its time on two things that change no result.

    It patches the whole language again at each call of a device function, and it follows each integer operation with
    an overflow check whose outcome it ignores outside debug mode.
    """
    patch_language, patched = interpreter._patch_lang, {}

    def patch_once(function):
        is_ours = function.__module__.startswith("tapwise")  # Triton's own functions see the language by another name
        if is_ours not in patched:
            patched[is_ours] = patch_language(function)
        return patched[is_ours]

    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with mock.patch.object(interpreter, "_patch_lang", patch_once), mock.patch.object(builder, "options", options):
        yield


@contextlib.contextmanager
def _with_boolean_masks():
    """The interpreter spreads a scalar comparison in its operands' type, and then refuses that as a mask."""
    builder = interpreter.interpreter_builder
    spread = builder.create_splat

    def create_splat(block_type, scalar):
        is_boolean = scalar.data.dtype == np.bool_
        return spread(block_type, interpreter.TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)

    with mock.patch.object(builder, "create_splat", create_splat):
        yield
