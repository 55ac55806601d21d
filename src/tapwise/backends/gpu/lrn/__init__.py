"""Local response normalisation, with each window summed in registers."""

from collections.abc import Iterable, Iterator
from typing import Any

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.gpu import blending, indexing
from tapwise.backends.gpu.launch import launch, needs_wide_indices
from tapwise.backends.gpu.lrn import kernels, strips
from tapwise.backends.gpu.lrn.strips import Config
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.lrn import Lrn, LrnBackward, Norm
from tapwise.problems.spec import ALIGNMENT, Spec


class Forward(Solver[Lrn, Config]):
    def configs(self, problem: Lrn, target: Target) -> Iterable[Config]:
        return [_config(problem.norm, problem.y, problem.x)]

    def attributes(self, problem: Lrn, config: Config) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Lrn, config: Config, schedule: Schedule) -> None:
        blend = blending.weights(problem.blend, problem.x.dtype)
        _launch(
            schedule, kernels.lrn_forward, problem.norm, config, {"x": schedule["x"], "y": schedule["y"]}, blend=blend
        )


class Backward(Solver[LrnBackward, Config]):
    """One pass with no workspace, unless the window has several axes or is very long."""

    def configs(self, problem: LrnBackward, target: Target) -> Iterator[Config]:
        config = _config(problem.norm, problem.dx, problem.x, problem.dy)
        yield config
        while config.samples > 1 and strips.swept_axes(problem.norm, problem.x.shape, config.axis):
            config = config._replace(samples=-(-config.samples // 4))  # a smaller workspace
            yield config

    def attributes(self, problem: LrnBackward, config: Config) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: LrnBackward, config: Config, schedule: Schedule) -> None:
        norm, (batch, *image) = problem.norm, problem.x.shape
        blend = blending.weights(problem.blend, problem.x.dtype)
        views = {name: schedule[name] for name in problem.operands}
        if not strips.swept_axes(norm, problem.x.shape, config.axis):
            _launch(schedule, kernels.lrn_backward, norm, config, views, blend=blend)
            return

        ratios = schedule.scratch((config.samples, *image), dtypes.accumulator(problem.x.dtype), problem.dx.order)
        for start in range(0, batch, config.samples):
            samples = min(config.samples, batch - start)
            dy, x, dx = (view.narrow(0, start, samples) for view in views.values())
            first = {"dy": dy, "x": x, "ratios": ratios.narrow(0, 0, samples)}
            _launch(schedule, kernels.lrn_ratios, norm, config, first)
            _launch(schedule, kernels.lrn_backward_from_ratios, norm, config, first | {"dx": dx}, blend=blend)


def _config(norm: Norm, output: Spec, *inputs: Spec) -> Config:
    """Strips lie along the window's slowest axis, so that neighbouring threads are neighbours in memory if they can."""
    order = [axis for axis in output.order if output.shape[axis] > 1] or [1]
    axis = next((axis for axis in order if axis in norm.axes), norm.axes[0])
    batch = output.shape[0]
    if axis == order[-1]:
        return Config(axis, max(ALIGNMENT // output.itemsize, 4), 1, 4, batch)

    beside = [other for other in order[order.index(axis) + 1 :] if other not in norm.axes] if axis in order else []
    vector = 1
    if order[-1] in beside and 0 not in beside:
        vector = min(4, *(indexing.vector_width(spec, beside) for spec in (output, *inputs)))
    length = 16 if vector == 1 else 8
    if norm.mode == "across":
        length = min(length, indexing.power_of_two(output.shape[axis]))
    return Config(axis, length, vector, 4, batch)


def _launch(schedule: Schedule, kernel: Any, norm: Norm, config: Config, views: dict[str, View], **more: Any) -> None:
    """The last of `views` is the output."""
    specs = [view.spec for view in views.values()]
    division = strips.Division(norm, specs[-1], config, needs_wide_indices(specs))
    launch(
        schedule,
        kernel,
        division.grid,
        **views,
        **{f"{name}_access": division.access(view.spec) for name, view in views.items()},
        geometry=division.geometry,
        formula=kernels.formula(norm, specs[0].dtype),
        num_warps=config.num_warps,
        **more,
    )
