import numpy as np

from tapwise.problems import notation
from tapwise.problems.window import Window
from tests.conformance.case import Case, normal


def integers(name, spec, rng):
    """Small integers, whose sums are exact in every float type. Not for layers that Winograd's algorithm takes."""
    return rng.integers(-2, 3, spec.shape)


def x_with_infinity(name, spec, rng):
    values = rng.standard_normal(spec.shape)
    if name == "x":
        values[(0, 1, *(size // 2 for size in spec.shape[2:]))] = np.inf
        values[(-1, -1, *[0] * (spec.ndim - 2))] = np.nan
    return values


def layer(dtype, n, c, k, image, kernel, *, data=normal, passes="fdw", marks=None, last=False, **options):
    """The cases of a layer's passes: (f)orward, backward-(d)ata and backward-filter (w).

    `marks` adds to the text of the operands that it names, and `last` marks all images as channels last.
    `options` holds the settings of the problems and the flags of the cases.
    """
    flags = {name: options.pop(name) for name in ("large", "portable", "tf32") if name in options}
    bias, residual, activation = (options.pop(name, None) for name in ("bias", "residual", "activation"))
    marks = dict.fromkeys(("x", "dy", "residual"), ":last" * last) | (marks or {})
    sliding = (options.get(name, default) for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)))
    x, w = (n, c, *image), (k, c // options.get("groups", 1), *kernel)
    y = (n, k, *Window.create(image, kernel, *sliding, options.get("crop", 0)).output)

    def line(name, operands, **settings):
        words = [f"{key}={'x'.join(map(str, shape))}{marks.get(key, '')}" for key, shape in operands.items() if shape]
        words += [f"{key}={notation.write_value(value)}" for key, value in (settings | options).items() if value]
        return " ".join([name, dtype, *words])

    def marked(name, shape):
        return {name: shape} if name in marks else {}

    forward = {"x": x, "w": w, "bias": bias and (k,), "residual": residual and y} | marked("y", y)
    lines = {
        "f": line("conv", forward, activation=activation),
        "d": line("conv_backward_data", {"dy": y, "w": w, "bias": bias and (c,)} | marked("dx", x), x_shape=x),
        "w": line("conv_backward_filter", {"dy": y, "x": x} | marked("dw", w), w_shape=w, with_bias=bias),
    }
    return [Case(lines[name], data, exact=data is integers, **flags) for name in passes]


def random_layer(seed, large):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def per_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank))

    rank = 1 + seed % 3
    if large:
        groups, inputs, outputs = pick(
            (1, 3, 20), (1, 19, 3), (1, 24, 37), (3, 4, 4), (2, 17, 8), (21, 1, 1), (5, 1, 2)
        )
        image, kernel = per_axis(*((40, 131), (9, 14, 23), (9, 10))[rank - 1]), per_axis(1, 2, 3, 3, 5)
    else:
        groups, inputs, outputs = pick((1, 3, 5), (1, 17, 2), (2, 2, 3), (3, 1, 1), (2, 1, 2))
        image, kernel = per_axis(3, 4), per_axis(*((2, 3), (1, 2), (1, 1, 2))[rank - 1])
    return layer(
        *("float32", pick(1, 2), groups * inputs, groups * outputs, image, kernel),
        groups=groups,
        stride=per_axis(1, 1, 2, 3 if large else 1),
        dilation=per_axis(1, 1, 2),
        padding=pick("same", "causal", per_axis((1, 1), (0, 2), (3, 1))),
        flip=pick(False, True),
        bias=pick(False, True),
        last=pick(False, True),
        marks={"w": pick("", ":last")},
        large=large,
    )


# Few taps and positions, as the interpreter's time grows with both.
SMALL = (2, 16, 8, (3, 5), (1, 2))
EPILOGUE = {"bias": True, "residual": True}
SLICED = {
    "x": "@4000,200,20,2:unaligned",
    "w": "@1,8,400,130",
    "bias": "@3",
    "dy": "@900,100,1,9",
    "residual": "@0,1,0,8",
}
SLICED_RESULTS = {"y": "@1000,1,120,9", "dx": "@2000,100,16,2", "dw": "@1,8,999,128"}
MIRRORED = {"x": "@240,-15,5,-1", "dy": "@-96,12,-4,1", "w": "@32,2,2,-1"}
KEPT = {"padding": "same", "large": True}

CASES = [
    *(case for seed in range(3) for case in random_layer(seed, large=False)),
    *(case for seed in range(3, 21) for case in random_layer(seed, large=True)),
    # Each float type.
    *layer("float32", *SMALL, data=integers, bias=True, portable=True),
    *layer("float16", *SMALL, data=integers, last=True),
    *layer("bfloat16", *SMALL, data=integers, last=True, portable=True),
    *layer("float64", *SMALL, stride=(1, 2), padding=(0, 1)),
    *layer("float32", *SMALL, tf32=True, passes="f"),
    # Geometry: padding wider than the kernel, stride phases that no tap reaches, input that no window reaches.
    *layer("float32", 1, 3, 4, (3,), (2,), padding=((4, 3),), bias=True, flip=True),
    *layer("float32", 1, 4, 3, (10,), (2,), stride=3, bias=True, data=integers),
    *layer("float32", 1, 4, 4, (9,), (2,), stride=2, dilation=2, groups=4, blend=(2, 1), passes="d"),
    *layer("float32", 1, 1, 1, (1, 1), (1, 1)),
    *layer("float32", 2, 5, 5, (4, 3), (3, 3), padding=((5, 0), (1, 4)), groups=5, large=True),
    *layer("float32", 2, 16, 16, (2, 1), (3, 3), padding=((3, 0), (1, 4)), large=True),
    # The end of the image is left out, as in a transposed convolution whose output padding exceeds its stride.
    *layer("float32", 2, 3, 4, (9, 12), (2, 3), dilation=3, crop=(2, 1), large=True),
    *layer("float32", 2, 5, 5, (9, 12), (2, 3), dilation=3, crop=(2, 1), groups=5, large=True),
    # The epilogue, blending and any strides.
    *layer("float32", *SMALL, **EPILOGUE, activation=("clipped_relu", 2), passes="f"),
    *layer("float32", *SMALL, **EPILOGUE, activation="silu", blend=(-1, 0), last=True, passes="f"),
    *layer("float32", *SMALL, **EPILOGUE, activation="relu", blend=(0.5, 2), data=integers),
    *layer("float32", *SMALL, **EPILOGUE, marks=SLICED | SLICED_RESULTS),
    *layer("float32", *SMALL, marks=MIRRORED, large=True),
    # An empty batch still has weight gradients, of zero.
    *layer("float32", 0, 4, 3, (5, 5), (3, 3), bias=True),
    # What is not finite stays in its window.
    *layer("float32", 1, 4, 4, (9,), (3,), padding=1, groups=2, data=x_with_infinity, passes="fw"),
    *layer("float32", 2, 16, 16, (13, 14), (3, 3), **KEPT, data=x_with_infinity, passes="fw"),
    *layer("float32", 2, 6, 6, (13, 21), (5, 5), groups=6, **KEPT, data=x_with_infinity, passes="fw"),
    *layer("float32", 2, 32, 32, (9, 9), (3, 3), groups=8, **KEPT, last=True, data=x_with_infinity, passes="fw"),
    # Depthwise.
    *layer("float32", 1, 3, 6, (7,), (4,), groups=3, padding="causal", bias=True, activation="relu", data=integers),
    *layer("float32", 3, 20, 20, (19, 37), (3, 3), groups=20, **KEPT, **EPILOGUE, activation="relu", blend=(2, 1)),
    *layer("float32", 2, 40, 40, (15, 18), (3, 3), groups=40, stride=2, **KEPT, last=True, data=integers),
    *layer("bfloat16", 2, 35, 35, (14, 14), (7, 7), groups=35, **KEPT, **EPILOGUE, last=True, flip=True),
    *layer("float16", 1, 5, 5, (12, 33), (13, 31), groups=5, **KEPT),
    *layer("float16", 1, 1, 1, (2, 70), (2, 2), padding="same", bias=True, portable=True),
    *layer("float16", 2, 2, 2, (5, 72), (3, 13), groups=2, **KEPT, data=x_with_infinity, passes="fw"),
    *layer("float16", 2, 2, 4, (150,), (5,), groups=2, stride=2, dilation=3, **KEPT, **EPILOGUE, blend=(2, 1)),
    *layer("bfloat16", 1, 2, 2, (7, 9, 20), (3, 9, 13), groups=2, stride=(2, 2, 1), **KEPT, last=True),
    *layer("float64", 2, 6, 18, (5, 6, 17), (3, 3, 3), groups=6, dilation=(1, 2, 1), **KEPT, bias=True),
    *layer("float32", 2, 18, 18, (300,), (31,), groups=18, **KEPT, marks={"x": ":last", "y": ""}),
    *layer("float32", 2, 16, 16, (3, 5), (1, 2), groups=16, **EPILOGUE, marks=SLICED | {"dy": ""}, large=True),
    # 3x3 at stride 1 with many channels.
    *layer("float32", 3, 32, 48, (14, 19), (3, 3), **KEPT, **EPILOGUE, activation="relu"),
    *layer("float32", 2, 70, 19, (11, 9), (3, 3), padding=(0, 2), last=True, flip=True, blend=(0.5, 2), large=True),
    *layer("float32", 1, 16, 24, (5, 9, 10), (3, 3, 3), **KEPT, bias=True),
    *layer("bfloat16", 2, 64, 64, (8, 12), (3, 3), groups=2, **KEPT, **EPILOGUE, activation="clipped_relu", last=True),
    *layer("float16", 1, 24, 16, (3, 10, 9), (1, 3, 3), **KEPT),
    # 1x1, small groups, stems and few outputs.
    *layer("float32", 3, 136, 72, (9, 13), (1, 1), large=True, data=integers),
    *layer("float32", 2, 40, 150, (9, 13), (1, 1), stride=2, last=True, **EPILOGUE, large=True),
    *layer("float32", 2, 64, 64, (10, 11), (3, 3), groups=16, **KEPT),
    *layer("float32", 2, 3, 40, (33, 30), (7, 7), stride=2, padding=3, bias=True, large=True),
    *layer("float32", 2, 3, 24, (16, 20), (4, 4), stride=4, last=True, large=True, data=integers),
    *layer("float32", 1, 40, 3, (21, 40), (3, 3), **KEPT, bias=True),
    *layer("float32", 70, 8, 2, (6, 5), (3, 2), **KEPT, last=True, bias=True),
]
