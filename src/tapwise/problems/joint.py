"""The canonical form of arrays that are walked in step, as the operands of a copy or an elementwise operator are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Joint(NamedTuple):
    """As few axes as possible (at least one), in order of the output's falling, positive strides.

    Both mappings are by operand name and count elements. A broadcast operand has strides of 0.
    """

    shape: tuple[int, ...]
    strides: dict[str, tuple[int, ...]]
    starts: dict[str, int]  # where the walk begins; not 0 where an axis was reversed

    @property
    def is_flat(self) -> bool:
        """Whether each operand is one run without gaps."""
        return all(strides == (1,) for strides in self.strides.values())


def join(shape: Sequence[int], strides: Mapping[str, Sequence[int]]) -> Joint:
    """Drops unit axes, reverses and sorts the others to follow the output, and merges those that continue each other.

    `strides` has each operand's strides along `shape`, the output's last.
    """
    starts = dict.fromkeys(strides, 0)
    if 0 in shape:
        return Joint((0,), dict.fromkeys(strides, (1,)), starts)

    axes = []
    for size, *steps in zip(shape, *strides.values(), strict=True):
        if steps[-1] < 0:
            starts = {
                name: start + (size - 1) * step for (name, start), step in zip(starts.items(), steps, strict=True)
            }
            steps = [-step for step in steps]
        if size > 1:
            axes.append((size, steps))

    merged: list[tuple[int, list[int]]] = []
    for size, steps in sorted(axes, key=lambda axis: -axis[1][-1]):
        continues = merged and merged[-1][1] == [size * step for step in steps]
        merged.append((size * merged.pop()[0] if continues else size, steps))
    sizes, steps_by_axis = zip(*(merged or [(1, [1] * len(strides))]), strict=True)
    return Joint(sizes, dict(zip(strides, zip(*steps_by_axis, strict=True), strict=True)), starts)
