"""Each operator as `torch.ops.tapwise.<name>`, which is how tracers see it. Eager calls do not come this way.

An operator's schema is its arrays, its shape settings, which may be symbolic, and its other settings as JSON.
Its results' shapes and strides come from the same problem type as in eager mode, built on symbolic sizes.
An absent result is an empty vector, as PyTorch cannot batch an operator that returns None.
"""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tapwise.arrays import torch_private
from tapwise.arrays.torch_kind import TORCH
from tapwise.engine.options import current
from tapwise.errors import ArgumentError
from tapwise.ops.autograd import onnx
from tapwise.ops.operator import BY_NAME, Operator, Recorded, present
from tapwise.ops.request import Request
from tapwise.problems import arguments
from tapwise.problems.spec import Spec

_LIBRARY = torch.library.Library("tapwise", "FRAGMENT")
arguments.SIZE_TYPES.add(torch.SymInt)


def call(operator: Operator, arrays: Sequence[Any], settings: Sequence[Any]) -> Any:
    """Calls the registered form of `operator`."""
    return _registered(operator).call(arrays, settings)


def register_all() -> None:
    """Lets `torch.export.load` find the operators of a saved program."""
    for operator in BY_NAME.values():
        _registered(operator)


class _Registered:
    def __init__(self, operator: Operator) -> None:
        self._operator, name = operator, operator.name
        self._shapes = [setting for setting in operator.settings if setting.endswith("_shape")]
        parameters = [f"Tensor{'?' * (array in operator.optional)} {array}" for array in operator.arrays]
        parameters += [*(f"SymInt[] {shape}" for shape in self._shapes), "str settings"]
        results = ["Tensor"] * len(operator.results)
        tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
        _LIBRARY.define(f"{name}({', '.join(parameters)}) -> ({', '.join(results)})", tags=tags)
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        # Not `register_autograd`, under which a forward-mode derivative is silently zero.
        _LIBRARY.impl(name, self._differentiate, "Autograd")
        torch.library.register_fake(f"tapwise::{name}", self._infer, lib=_LIBRARY)
        self._op = getattr(torch.ops.tapwise, name).default

    def call(self, arrays: Sequence[Any], settings: Sequence[Any]) -> Any:
        for name, array in zip(self._operator.arrays, arrays, strict=True):
            if not (isinstance(array, Tensor) or (array is None and name in self._operator.optional)):
                raise ArgumentError(f"{name} is of type {type(array).__name__}; expected {TORCH.noun}")
        named = dict(zip(self._operator.settings, map(arguments.plain, settings), strict=True))
        shapes = [arguments.integers(name, named.pop(name)) for name in self._shapes]
        results = self._op(*arrays, *shapes, json.dumps(named, default=_constant))
        if len(self._operator.results) == 1:
            return results
        return tuple([None if result.shape == (0,) else result for result in results])

    def _unpack(self, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The arrays and the settings, from the schema's arguments."""
        count = len(self._operator.arrays)
        named = _parsed(given[-1]) | dict(zip(self._shapes, map(tuple, given[count:-1]), strict=True))
        return given[:count], tuple([named[name] for name in self._operator.settings])

    def _request(self, arrays: Sequence[Any], settings: Sequence[Any]) -> Request:
        operator = self._operator
        specs = {name: _spec(array) for name, array in present(operator.arrays, arrays).items()}
        return Request.create(operator, specs, dict(zip(operator.settings, settings, strict=True)), None)

    @torch_private.never_compile
    def _run(self, *given: Any) -> Any:
        arrays, settings = self._unpack(given)
        with torch_private.plain_dispatch():
            results = self._operator.find(TORCH, arrays, settings, None, current()).run(arrays)
            return results if len(self._operator.results) == 1 else _filled(results, arrays[0])

    def _infer(self, *given: Any) -> Any:
        specs = self._request(*self._unpack(given)).specs
        results = [
            spec and given[0].new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))
            for spec in map(specs.get, self._operator.results)
        ]
        return results[0] if len(results) == 1 else _filled(results, given[0])

    @torch_private.never_compile
    def _differentiate(self, *given: Any) -> Any:
        operator, count = self._operator, len(self._operator.arrays)

        def run(arrays: tuple[Any, ...]) -> Any:
            with torch_private.below_autograd():
                return self._op(*arrays, *given[count:])

        arrays, settings = self._unpack(given)
        if (exporter := sys.modules.get("torch.onnx")) and exporter.is_in_onnx_export():
            named = dict(zip(operator.settings, settings, strict=True))
            return onnx.translate(self._request(arrays, settings), arrays, named)
        if not TORCH.is_traced(arrays):
            return run(arrays)
        problem = self._request(arrays, settings).problem
        switches = TORCH.switches(problem.switches, problem.device)
        return Recorded(operator, problem, settings, current(), switches, run).trace(arrays)


_registered = functools.cache(_Registered)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> dict[str, Any]:
    return {name: arguments.plain(value) for name, value in json.loads(text).items()}


def _filled(results: Sequence[Any], like: Tensor) -> tuple[Tensor, ...]:
    return tuple([like.new_empty(0) if result is None else result for result in results])


def _constant(value: Any) -> Any:
    """Fixes a symbolic setting, so that the graph is compiled again if it changes. A problem refuses other types."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return repr(value)


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.stride(), "cpu" if tensor.is_meta else tensor.device)
