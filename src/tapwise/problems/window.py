"""The geometry of a kernel sliding over an image."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments
from tapwise.problems.problem import unless_default


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis, outermost first."""

    image: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]  # negative if no output is wanted for the image's end, as in some transposed convolutions

    @classmethod
    def create(
        cls, image: tuple[int, ...], kernel: tuple[int, ...], stride: Any, padding: Any, dilation: Any, crop: Any = 0
    ) -> Window:
        """`crop` is taken off the padding after each axis."""
        stride = arguments.per_axis("stride", stride, len(image), least=1)
        dilation = arguments.per_axis("dilation", dilation, len(image), least=1)
        spans = _spans(kernel, dilation)
        before, after = zip(*_padding_pairs(padding, image, spans, stride), strict=True)
        arguments.check_64_bits(stride=stride, dilation=dilation, padding=before + after)
        after = tuple(map(operator.sub, after, arguments.per_axis("crop", crop, len(image), least=0)))
        window = cls(image, kernel, stride, dilation, before, after)
        if any(size < 1 for size in window.output):
            raise ArgumentError(
                f"the kernel {kernel} with dilation {dilation} spans {spans}; expected it to fit the input {image} "
                f"with padding {padding!r}, which spans {window.padded}"
            )
        return window

    @classmethod
    def transposed(
        cls, output: tuple[int, ...], kernel: tuple[int, ...], stride: Any, padding: Any, dilation: Any, extra: Any
    ) -> Window:
        """The window that gives `output`, over the smallest image that does so plus the output padding `extra`."""
        stride = arguments.per_axis("stride", stride, len(output), least=1)
        dilation = arguments.per_axis("dilation", dilation, len(output), least=1)
        extra = arguments.per_axis("output_padding", extra, len(output), least=0)
        is_same = isinstance(padding, str) and padding == "same"
        if any(
            amount >= (1 if is_same else max(steps)) for amount, *steps in zip(extra, stride, dilation, strict=True)
        ):
            expected = "0 with padding 'same'" if is_same else f"less than the stride {stride} or dilation {dilation}"
            raise ArgumentError(f"output_padding is {extra}; expected {expected}")
        spans, scaled = _spans(kernel, dilation), tuple(map(operator.mul, output, stride))
        pairs = _padding_pairs(padding, scaled, spans, stride)
        axes = zip(scaled, stride, spans, pairs, extra, strict=True)
        image = scaled if is_same else tuple(size - step + span - sum(pair) + e for size, step, span, pair, e in axes)
        if any(size < 1 for size in image):
            raise ArgumentError(f"padding is {padding!r}, which leaves a result of size {image}; expected at least 1")
        # An output padding of a whole stride would make room for one more window.
        crop = tuple(max(amount + 1 - step, 0) for amount, step in zip(extra, stride, strict=True))
        return cls.create(image, kernel, stride, pairs, dilation, crop)

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.before, self.image, self.after, strict=True)))

    @property
    def spans(self) -> tuple[int, ...]:
        """From the first tap to the last, both included."""
        return _spans(self.kernel, self.dilation)

    @functools.cached_property
    def output(self) -> tuple[int, ...]:
        axes = zip(self.padded, self.spans, self.stride, strict=True)
        return tuple((padded - span) // stride + 1 for padded, span, stride in axes)

    @functools.cached_property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        """With `crop`, the `padding` that `create` rebuilds this from."""
        return tuple((before, max(after, 0)) for before, after in zip(self.before, self.after, strict=True))

    @functools.cached_property
    def crop(self) -> tuple[int, ...]:
        return tuple(max(-after, 0) for after in self.after)

    def settings(self) -> dict[str, Any]:
        """The keywords of `create` in their shortest spelling."""
        padding = _shortest(self.before) if self.before == self.after else self.pairs
        return unless_default(
            stride=(_shortest(self.stride), 1),
            padding=(padding, 0),
            dilation=(_shortest(self.dilation), 1),
            crop=(_shortest(self.crop), 0),
        )


def _shortest(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else values


def _spans(kernel: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple((taps - 1) * step + 1 for taps, step in zip(kernel, dilation, strict=True))


def _padding_pairs(
    padding: Any, image: Sequence[int], spans: Sequence[int], stride: Sequence[int]
) -> list[tuple[int, ...]]:
    rank = len(image)
    if isinstance(padding, str):
        arguments.one_of("padding", padding, ("valid", "same", "causal"))
        if padding == "same":
            totals = [
                max(span - 1 - (size - 1) % step, 0) for size, span, step in zip(image, spans, stride, strict=True)
            ]
            return [(total // 2, total - total // 2) for total in totals]
        return [(span - 1 if padding == "causal" else 0, 0) for span in spans]
    if arguments.is_sequence(padding) and any(map(arguments.is_sequence, padding)):
        if len(padding) != rank or not all(arguments.is_sequence(pair) and len(pair) == 2 for pair in padding):
            raise ArgumentError(f"padding is {padding!r}; expected a (before, after) pair for each of {rank} axes")
        return [arguments.integers("padding", pair, least=0) for pair in padding]
    return [(amount, amount) for amount in arguments.per_axis("padding", padding, rank, least=0)]
