import numpy as np

from tapwise.problems.window import Window
from tests.conformance.case import Case


def scattered(name, spec, rng):
    """Offsets of a few pixels, so that many samples straddle an edge."""
    return rng.standard_normal(spec.shape) * (2 if name == "offset" else 1)


def integers(name, spec, rng):
    """Sparse small integers, and offsets in half pixels: each sample and each sum is exact in every float type."""
    if name == "offset":
        return rng.integers(-4, 5, spec.shape) / 2
    return rng.integers(-1, 2, spec.shape) * (rng.random(spec.shape) < 0.7)


def regular(name, spec, rng):
    """Zero offsets, as at initialisation. With padding they sample coordinate -1, where the slope is not zero."""
    return np.zeros(spec.shape) if name == "offset" else rng.standard_normal(spec.shape)


def quarters(name, spec, rng):
    return np.full(spec.shape, 0.25) if name == "offset" else rng.standard_normal(spec.shape)


def converging(name, spec, rng):
    """Every sample lands within a pixel or two of the top left corner."""
    if name != "offset":
        return rng.standard_normal(spec.shape)
    positions = np.tile(np.indices(spec.shape[2:]), (spec.shape[1] // 2, 1, 1))
    return rng.random(spec.shape) - positions + 1


def _with_some(operand, *specials):
    def data(name, spec, rng):
        values = scattered(name, spec, rng)
        if name == operand:
            values.flat[rng.choice(values.size, len(specials), replace=False)] = specials
        return values

    data.__name__ = f"{operand}_with_{'_'.join(map(str, specials))}"
    return data


def _passes(dtype, n, c, k, image, kernel=(1, 3), *, og=1, groups=1, stride=1, padding=(0, 1), dilation=1, **extras):
    """The lines of a layer's forward and backward problems. `marks` adds to the text of the operands that it names."""
    output = Window.create(image, kernel, stride, padding, dilation).output
    taps = kernel[0] * kernel[1]
    shapes = {
        "x": (n, c, *image),
        "offset": (n, og * taps * 2, *output),
        "w": (k, c // groups, *kernel),
        "mask": (n, og * taps, *output) if extras.get("mask", True) else None,
    }
    marks = extras.get("marks", {})

    def text(value, separator=","):
        return separator.join(text(item, ":") for item in value) if isinstance(value, tuple) else str(value)

    def operands(**shapes):
        return " ".join(f"{name}={text(shape, 'x')}{marks.get(name, '')}" for name, shape in shapes.items() if shape)

    settings = f"stride={text(stride)} padding={text(padding)} dilation={text(dilation)} groups={groups}"
    common = f"{dtype} {operands(**shapes)} {settings} {extras.get('both', '')}"
    forward = f"deform_conv {common} {operands(bias=extras.get('bias', True) and (k,))} {extras.get('forward', '')}"
    want = extras.get("want", "dx,doffset,dmask,dw,dbias")
    backward = f"deform_conv_backward {common} {operands(dy=(n, k, *output))} want={want} {extras.get('backward', '')}"
    return [" ".join(line.split()) for line in (forward, backward)]


def _cases(lines, data=scattered, **flags):
    return [Case(line, data, exact=data is integers, **flags) for line in lines]


def _random_layer(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    groups, og = pick(1, 1, 2, 3), pick(1, 1, 2, 3, 4)
    channels = int(np.lcm(groups, og)) * pick(1, 2, 3, 5, 8)
    return _passes(
        ("float32", "float16", "float64", "bfloat16")[seed % 4],
        *(pick(1, 2), channels, groups * pick(1, 3, 7, 17), (pick(5, 6), pick(5, 7))),
        pick((1, 1), (1, 2), (3, 1), (2, 2)),
        og=og,
        groups=groups,
        stride=(pick(1, 1, 2), pick(1, 2, 3)),
        padding=(pick(0, 1, 2), pick(0, 1)),
        dilation=(pick(1, 1, 2), pick(1, 2)),
        mask=pick(True, False),
        bias=pick(True, False),
        marks={name: pick("", ":last") for name in ("x", "offset", "w", "mask", "dy")},
    )


# Few taps and positions, as the interpreter's time grows with both.
SMALL = ("float32", 2, 16, 8, (3, 5))
SMALL_HALF = ("float16", *SMALL[1:])
SQUARE = {"kernel": (3, 3), "padding": 1}
SLICED = {
    "x": "@4000,200,20,2:unaligned",
    "w": "@1,8,400,130",
    "offset": "@0,50,7,1",
    "bias": "@3",
    "dy": "@900,100,1,9",
}
MIRRORED = {"x": "@240,-15,5,-1", "mask": "@-45,15,-5,1"}
WIDE_OFFSETS = {"offset": ":float32", "mask": ":float32"}
STRIDED_GRADIENTS = "dx=2x16x3x5@2000,100,16,2 doffset=2x6x3x5:last dmask=2x3x3x5@135,15,5,1 dw=8x16x1x3@1,8,999,128"

CASES = [
    *(case for seed in range(12) for case in _cases(_random_layer(seed))),
    *_cases(_passes(*SMALL), integers, portable=True),
    *_cases(_passes(*SMALL_HALF), integers),
    *_cases(_passes("bfloat16", *SMALL[1:]), integers, portable=True),
    *_cases(_passes("float64", 1, 16, 8, (2, 9)), integers, portable=True),
    *_cases(_passes("float32", 1, 4, 3, (4, 4), **SQUARE), regular),
    *_cases(_passes(*SMALL), tf32=True),
    # Channel structure: narrow offset groups, groups that straddle each other, depthwise, a single element.
    *_cases(_passes("float16", 2, 32, 24, (3, 5), og=4), portable=True),
    *_cases(_passes("float32", 1, 48, 4, (5, 5), og=2)),
    *_cases(_passes("float32", 1, 12, 10, (5, 6), og=3, groups=2), integers),
    *_cases(_passes("float16", 1, 32, 32, (7, 7), groups=4, stride=2)),
    *_cases(_passes("float32", 1, 3, 3, (6, 5), og=3, groups=3, mask=False, bias=False)),
    *_cases(_passes("float32", 1, 1, 1, (1, 1), (1, 1), padding=0)),
    *_cases(_passes("float16", 1, 136, 72, (4, 5))),
    # Geometry: height and width are never swapped; uneven padding; a coordinate keeps its fraction far from the origin.
    *_cases(_passes("float32", 1, 4, 3, (9, 4), (5, 1), padding=(2, 0)), integers),
    *_cases(_passes("float32", 1, 4, 3, (6, 6), (2, 3), padding=((0, 3), (2, 1)), stride=(2, 1))),
    *_cases(_passes("float16", 1, 4, 4, (1, 700), (1, 1), padding=0), quarters),
    *_cases(_passes("float32", 1, 2, 2, (1, 70_000)), large=True),
    # Memory: any strides, mixed types, blending.
    *_cases(_passes(*SMALL, marks=SLICED, forward="y=2x8x3x5@1000,1,120,9", backward=STRIDED_GRADIENTS)),
    *_cases(_passes(*SMALL, marks=MIRRORED)),
    *_cases(_passes(*SMALL_HALF, marks=WIDE_OFFSETS)),
    *_cases(_passes(*SMALL, marks={"offset": ":float16", "mask": ":float16"}, both="autocast=float16")),
    *_cases(_passes(*SMALL, both="blend=0.5,2"), integers),
    *_cases(_passes(*SMALL_HALF, both="blend=-1,0")),
    # Each gradient alone.
    *(_cases(_passes(*SMALL_HALF, want=want))[1] for want in ("dx", "doffset", "dmask", "dw", "dbias")),
    # An empty batch still has weight gradients, of zero.
    *_cases(_passes("float32", 0, 4, 3, (5, 5))),
    *_cases(_passes("float32", 0, 4, 3, (5, 5), both="blend=1,0.5")),
    # No offset reaches outside the arrays, and nothing that is not finite spreads.
    *_cases(_passes(*SMALL), _with_some("offset", np.inf, -np.inf, 1e30, -1e30, 3e9, -3e9)),
    *_cases(_passes(*SMALL_HALF, want="dx"), _with_some("offset", np.nan, np.nan, np.inf)),
    *_cases(_passes("float16", 1, 16, 8, (6, 6), groups=2), _with_some("x", np.inf, np.nan)),
    *_cases(_passes("float16", 1, 16, 8, (4, 6), want="dx"), _with_some("dy", np.inf))[1:],
    *_cases(_passes("float16", 1, 16, 8, (6, 19)), converging),
    # Many tiles, chunks and threads.
    *_cases(_passes("float32", 80, 4, 4, (5, 5), **SQUARE), large=True),
    *_cases(_passes("float16", 504, 8, 8, (4, 4), **SQUARE), large=True),
    *_cases(_passes("float16", 3, 128, 128, (25, 38), **SQUARE), large=True, portable=True),
    *_cases(_passes("bfloat16", 2, 256, 320, (13, 19), **SQUARE, marks={"x": ":last", "dy": ":last"}), large=True),
    *_cases(_passes("float32", 2, 64, 64, (30, 41), og=8, **SQUARE), large=True),
    *_cases(_passes("float32", 2, 200, 136, (15, 17), **SQUARE), integers, large=True),
    *_cases(_passes("float16", 2, 64, 96, (16, 16), (7, 7), padding=3), large=True),
]
