"""Deformable convolution in 1 to 3 spatial dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments, dtypes
from tapwise.problems.conv import ConvSizes
from tapwise.problems.problem import (
    OVERWRITE,
    Blend,
    Problem,
    check_floats,
    check_one_device,
    check_same_dtype,
    check_shape,
    output,
)
from tapwise.problems.spec import Spec


@dataclass(frozen=True)
class DeformSizes(ConvSizes):
    """The sizes that all passes of one deformable convolution share."""

    offset_groups: int

    @classmethod
    def create(
        cls, x: Spec, offset: Spec, mask: Spec | None, w_shape: tuple[int, ...], groups: Any, **sliding: Any
    ) -> DeformSizes:
        plain = ConvSizes.of(x, w_shape, groups, **sliding)
        batch, in_channels, window = plain.batch, plain.in_channels, plain.window

        per_group = window.rank * window.taps
        if offset.ndim != x.ndim or offset.shape[1] == 0 or offset.shape[1] % per_group:
            raise ArgumentError(
                f"offset has shape {offset.shape}; expected {x.ndim} axes and a multiple of {per_group} channels "
                f"({window.rank} for each of {window.taps} taps)"
            )
        offset_groups = offset.shape[1] // per_group
        if in_channels % offset_groups:
            raise ArgumentError(
                f"offset has {offset.shape[1]} channels, which make {offset_groups} offset groups; "
                f"expected a number that divides the {in_channels} channels of x"
            )
        check_shape("offset", offset, (batch, offset.shape[1], *window.output), "the output's batch and spatial size")
        check_shape("mask", mask, (batch, offset_groups * window.taps, *window.output), "one value for each sample")
        return cls(batch, in_channels, plain.out_channels, plain.groups, window, offset_groups)

    @property
    def offset_channels(self) -> int:
        """Input channels that share their offsets."""
        return self.in_channels // self.offset_groups


def _product_type(autocast: Any, multiplied: dict[str, Spec | None]) -> str:
    """The type of the products. Only under autocast may the arrays that enter them differ in type."""
    if autocast is not None:
        return arguments.one_of("autocast", autocast, ("float16", "bfloat16"))
    check_same_dtype(multiplied)
    return next(spec.dtype for spec in multiplied.values() if spec is not None)


def _autocast_setting(problem: Problem, product: str) -> dict[str, Any]:
    multiplied = (spec for name, spec in problem.operands.items() if not name.endswith(("offset", "mask")))
    return {"autocast": product} if any(spec.dtype != product for spec in multiplied) else {}


@dataclass(frozen=True)
class DeformConv(Problem):
    """The forward pass. Each operand has its own float type, and products may be rounded to the type `product`."""

    name = "deform_conv"
    inputs = ("x", "offset", "w", "bias", "mask")
    outputs = ("y",)
    images = ("x", "offset", "mask", "y")
    switches = "matmul"

    x: Spec
    offset: Spec
    w: Spec
    bias: Spec | None
    mask: Spec | None
    y: Spec
    sizes: DeformSizes
    product: str
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        x: Spec,
        offset: Spec,
        w: Spec,
        bias: Spec | None = None,
        mask: Spec | None = None,
        y: Spec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        autocast: Any = None,
        contiguous: Any = False,
        blend: Any = None,
    ) -> DeformConv:
        """`contiguous` asks for a row-major result whatever the order of `x`."""
        inputs = {"x": x, "offset": offset, "w": w, "bias": bias, "mask": mask}
        check_one_device(inputs)
        check_floats(inputs)
        product = _product_type(autocast, {"x": x, "w": w, "bias": bias})
        sizes = DeformSizes.create(x, offset, mask, w.shape, groups, stride=stride, padding=padding, dilation=dilation)
        check_shape("bias", bias, (sizes.out_channels,), "one value for each output channel")
        y = output("y", y, x.dense(sizes.y_shape, order=None if contiguous else x.image_order))
        return cls(x, offset, w, bias, mask, y, sizes, product, Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return self.sizes.settings() | _autocast_setting(self, self.product)

    @property
    def flops(self) -> int:
        return self.sizes.product_flops


@dataclass(frozen=True)
class DeformConvBackward(Problem):
    """Any subset of the gradients: one that is not wanted is None. `w` is None if no wanted gradient needs it."""

    name = "deform_conv_backward"
    inputs = ("dy", "x", "offset", "w", "mask")
    outputs = ("dx", "doffset", "dmask", "dw", "dbias")
    images = ("dy", "x", "offset", "mask", "dx", "doffset", "dmask")
    switches = "matmul"

    dy: Spec
    x: Spec
    offset: Spec
    w: Spec | None
    mask: Spec | None
    dx: Spec | None
    doffset: Spec | None
    dmask: Spec | None
    dw: Spec | None
    dbias: Spec | None
    sizes: DeformSizes
    product: str
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        dy: Spec,
        x: Spec,
        offset: Spec,
        w: Spec | None = None,
        mask: Spec | None = None,
        dx: Spec | None = None,
        doffset: Spec | None = None,
        dmask: Spec | None = None,
        dw: Spec | None = None,
        dbias: Spec | None = None,
        want: Any = ("dx", "doffset", "dmask", "dw"),
        w_shape: Any = None,
        bias_dtype: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        autocast: Any = None,
        blend: Any = None,
    ) -> DeformConvBackward:
        """`want` names the gradients; without a mask, "dmask" is passed over. `w_shape` stands in for an absent `w`."""
        inputs = {"x": x, "dy": dy, "offset": offset, "w": w, "mask": mask}
        check_one_device(inputs)
        check_floats(inputs)
        product = _product_type(autocast, {"x": x, "dy": dy, "w": w})
        weights = w or x.dense(arguments.integers("w_shape", w_shape, least=1))
        sizes = DeformSizes.create(
            x, offset, mask, weights.shape, groups, stride=stride, padding=padding, dilation=dilation
        )
        check_shape("dy", dy, sizes.y_shape, "the forward result's shape")

        names = want if arguments.is_sequence(want) else (want,)
        wanted = {arguments.one_of("want", name, cls.outputs) for name in names} - (set() if mask else {"dmask"})
        if not wanted or (w is None and wanted - {"dw", "dbias"}):
            raise ArgumentError(f"want is {want!r}; expected at least one gradient, and without w only dw and dbias")
        bias = weights.dense((sizes.out_channels,), bias_dtype and dtypes.name_of(bias_dtype))
        check_floats({"bias": bias})

        def gradient(name: str, given: Spec | None, of: Spec | None) -> Spec | None:
            if of is not None and name in wanted:
                return output(name, given, of.dense(order=of.image_order if of.ndim > 1 else None))
            if given is not None:
                raise ArgumentError(f"out holds an array for {name}; expected None, as that gradient is not computed")
            return None

        return cls(
            *(dy, x, offset, w, mask),
            gradient("dx", dx, x),
            gradient("doffset", doffset, offset),
            gradient("dmask", dmask, mask),
            gradient("dw", dw, weights),
            gradient("dbias", dbias, bias),
            *(sizes, product, Blend.of(blend)),
        )

    def settings(self) -> dict[str, Any]:
        settings = {"want": tuple(name for name in self.outputs if name in self.operands)} | self.sizes.settings()
        if self.w is None:
            settings["w_shape"] = self.sizes.w_shape
        if self.dbias is not None and self.dbias.dtype != (self.w or self.x).dtype:
            settings["bias_dtype"] = self.dbias.dtype
        return settings | _autocast_setting(self, self.product)

    @property
    def wants_data(self) -> bool:
        """Whether any gradient that flows through the samples is wanted."""
        return any((self.dx, self.doffset, self.dmask))

    @property
    def flops(self) -> int:
        return self.sizes.product_flops * (self.wants_data + (self.dw is not None))
