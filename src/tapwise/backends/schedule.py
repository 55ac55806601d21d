"""The list of steps that an algorithm draws up for a problem, before any memory exists."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tapwise.arrays.kind import Frame, Step
from tapwise.backends.algorithm import REPRODUCIBLE, Algorithm, Target
from tapwise.problems.clear import Clear
from tapwise.problems.problem import OVERWRITE, Blend, Problem
from tapwise.problems.relayout import Relayout
from tapwise.problems.spec import ALIGNMENT, Spec

WORKSPACE = -1  # the workspace's slot in a frame
SCRATCH_ALIGNMENT = 256  # bytes; a multiple of every device's cache line


@dataclass(frozen=True, slots=True)
class View:
    """An array that will lie `offset` bytes into an operand or into the workspace."""

    slot: int
    offset: int
    spec: Spec

    def address(self, frame: Frame) -> int:
        base = frame.addresses[self.slot]
        return self.offset + (base + -base % SCRATCH_ALIGNMENT if self.slot == WORKSPACE else base)

    def shift(self, elements: int) -> View:
        """The same layout, starting `elements` further on."""
        step = elements * self.spec.itemsize
        spec = self.spec if step % ALIGNMENT == 0 else replace(self.spec, aligned=False)
        return View(self.slot, self.offset + step, spec)

    def narrow(self, axis: int, start: int, length: int) -> View:
        return self.take(axis, range(start, start + length))

    def take(self, axis: int, indices: range) -> View:
        """A slice of one axis, with any step."""
        shape, strides = list(self.spec.shape), list(self.spec.strides)
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
        return self.restride(shape, strides).shift(indices.start * self.spec.strides[axis])

    def permute(self, *axes: int) -> View:
        return replace(self, spec=self.spec.permute(*axes))

    def reshape(self, *shape: int) -> View:
        """Splitting axes always works; the caller must know that those it merges are evenly spaced."""
        spec = self.spec.reshape(*shape)
        assert spec is not None, f"{self.spec} cannot be viewed as {shape}"
        return replace(self, spec=spec)

    def restride(self, shape: Sequence[int], strides: Sequence[int], dtype: str | None = None) -> View:
        """Another array that starts at the same address."""
        return replace(self, spec=Spec(shape, dtype or self.spec.dtype, strides, self.spec.device, self.spec.aligned))


class Schedule:
    """Collects an algorithm's steps and lays out its scratch memory, so the two cannot disagree.

    `schedule["x"]` is the view of an operand. Steps run in the order in which they are added.
    """

    def __init__(self, problem: Problem, target: Target, choose: Callable[[Problem], tuple[Algorithm, object]]) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.attributes = REPRODUCIBLE
        self._device = problem.device
        self._choose = choose
        self._views = {name: View(slot, 0, spec) for slot, (name, spec) in enumerate(problem.operands.items())}
        self._used = self._peak = 0

    def __getitem__(self, name: str) -> View:
        return self._views[name]

    def get(self, name: str) -> View | None:
        """The view of an optional operand."""
        return self._views.get(name)

    @property
    def workspace_bytes(self) -> int:
        """Includes the slack that lets a workspace start at any address."""
        return self._peak and self._peak + SCRATCH_ALIGNMENT - 1

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def scratch(self, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> View:
        """Uninitialised memory without gaps, held until the enclosing `scope` ends."""
        spec = Spec(shape, dtype, device=self._device).dense(order=order)
        start = self._used + -self._used % SCRATCH_ALIGNMENT
        self._used = start + spec.nbytes
        self._peak = max(self._peak, self._used)
        return View(WORKSPACE, start, spec)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch memory claimed within is free for later steps afterwards."""
        used = self._used
        yield
        self._used = used

    def solve(self, problem: Problem, **operands: View | None) -> None:
        """Adds a sub-problem, which the engine plans under the same options."""
        algorithm, config = self._choose(problem)
        self.delegate(problem, algorithm, config, **operands)

    def delegate(self, problem: Problem, algorithm: Algorithm, config: object, **operands: View | None) -> None:
        """Adds a sub-problem, solved by the given algorithm."""
        outer = self._views
        self._views = {name: view for name, view in operands.items() if view is not None}
        with self.scope():
            self.include(problem, algorithm, config)
        self._views = outer

    def include(self, problem: Problem, algorithm: Algorithm, config: object) -> None:
        """Adds the steps of `algorithm`, on the current operands."""
        own = algorithm.attributes(problem, config)
        self.attributes = (self.attributes & own) | ((self.attributes | own) - REPRODUCIBLE)
        algorithm.schedule(problem, config, self)

    def copy(self, src: View, dst: View, blend: Blend = OVERWRITE) -> None:
        """Copies between any layouts, converting and blending on the way."""
        self.solve(Relayout(src.spec, dst.spec, blend), src=src, dst=dst)

    def zeros(self, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> View:
        """`scratch`, set to zero."""
        view = self.scratch(shape, dtype, order)
        self.solve(Clear(view.spec), dst=view)
        return view

    def staged_input(self, view: View, dtype: str, order: Sequence[int] | None = None) -> View:
        """`view` in `dtype`, aligned, without gaps and with its axes in `order`: itself if it is so, else a copy."""
        if _is_arranged(view.spec, dtype, order):
            return replace(view, spec=view.spec.dense(order=order))
        staged = self.scratch(view.spec.shape, dtype, order)
        self.copy(view, staged)
        return staged

    @contextlib.contextmanager
    def staged_output(self, view: View, dtype: str, order: Sequence[int] | None, blend: Blend) -> Iterator[View]:
        """A place like that of `staged_input` for steps to overwrite. It is blended into `view` afterwards."""
        if blend == OVERWRITE and _is_arranged(view.spec, dtype, order):
            yield replace(view, spec=view.spec.dense(order=order))
        else:
            staged = self.scratch(view.spec.shape, dtype, order)
            yield staged
            self.copy(staged, view, blend)


def _is_arranged(spec: Spec, dtype: str, order: Sequence[int] | None) -> bool:
    return spec.dtype == dtype and spec.aligned and spec.same_layout(spec.dense(order=order))
