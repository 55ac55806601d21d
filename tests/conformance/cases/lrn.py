import numpy as np

from tests.conformance.case import Case, normal


def near_300(name, spec, rng):
    """The squares overflow float16."""
    return rng.standard_normal(spec.shape) * 20 + 300 if name == "x" else rng.standard_normal(spec.shape)


def one_huge_channel(name, spec, rng):
    """A running sum that adds and later subtracts this channel would spoil those after it."""
    values = rng.standard_normal(spec.shape)
    if name == "x":
        values[:, 3] = 1e30
    return values


def not_finite(name, spec, rng):
    values = rng.standard_normal(spec.shape)
    if name == "x":
        values.flat[rng.choice(values.size, 2, replace=False)] = np.nan, np.inf
    return values


def _passes(dtype, x, settings, data=normal, dy=None, out=None, **flags):
    """An alpha near 1 is the default here, as a small one hides a misplaced window."""
    settings += "" if "alpha" in settings else " alpha=0.9"
    y, dx = (f" y={out}", f" dx={out}") if out else ("", "")
    return [
        Case(f"lrn {dtype} x={x}{y} {settings}", data, **flags),
        Case(f"lrn_backward {dtype} dy={dy or x} x={x}{dx} {settings}", data, **flags),
    ]


FIRST, LAST = "2x13x5x7", "2x13x5x7:last"

CASES = [
    # Across channels: odd and even windows, both leans, one-sided, and larger than the axis.
    *_passes("float32", FIRST, "size=5", portable=True),
    *_passes("float32", LAST, "size=5"),
    *_passes("float32", FIRST, "size=4 beta=0.6 k=2"),
    *_passes("float32", LAST, "size=1,2 beta=1"),
    *_passes("float32", "1x6x37", "size=0,3 beta=-0.4"),
    *_passes("float32", "3x4x2x3x3", "size=1 beta=0.5"),
    *_passes("float32", "2x3x5x7", "size=1001 alpha=300"),
    *_passes("float32", "1x70x3:last", "size=41 beta=2.5 alpha=3"),
    *_passes("float32", "5x37x1x1", "size=5 k=0"),
    *_passes("float32", "2x1x5x7", "size=5"),
    *_passes("float64", FIRST, "size=5 beta=0.6"),
    *_passes("float64", LAST, "size=5"),
    # Within a channel, in 1 to 3 axes.
    *_passes("float32", "2x3x37", "size=4 mode=within"),
    *_passes("float32", "2x3x6x19", "size=3 mode=within", portable=True),
    *_passes("float16", "2x19x4x5:last", "size=1,2 beta=0.6 mode=within"),
    *_passes("float32", "1x2x4x5x6", "size=2 mode=within"),
    *_passes("float64", "1x3x2x9:last", "size=7 alpha=9 mode=within"),
    # Squares are summed in float32, and a value reaches only the windows that hold it.
    *_passes("float16", "2x13x35", "size=5 alpha=0.0001", near_300),
    *_passes("float16", "2x16x5x7:last", "size=5 alpha=0.001", near_300, portable=True),
    *_passes("bfloat16", FIRST, "size=5 alpha=0.0001", near_300),
    *(case for x in (FIRST, LAST) for case in _passes("float32", x, "size=5", one_huge_channel)),
    *(case for x in (FIRST, LAST) for case in _passes("float32", x, "size=5", not_finite)),
    *_passes("float32", "2x3x6x19", "size=3 mode=within", not_finite),
    # Memory: any strides, mixed layouts, blending, an empty batch.
    *_passes("float32", "2x13x5x7@2000,-100,16,2:unaligned", "size=5", dy=f"{FIRST}@0,0,0,0", out=LAST),
    *_passes("float32", LAST, "size=5", dy=FIRST),
    *_passes("float32", FIRST, "size=5 blend=0.5,2", out=FIRST),
    *_passes("float32", LAST, "size=5 blend=-1,0", out=LAST),
    *_passes("float32", "2x3x6x19@400,1,-60,3", "size=3 mode=within blend=2,1", out="2x3x6x19"),
    *_passes("float32", "0x13x5x7", "size=5"),
    # Many tiles and threads.
    *_passes("float32", "3x96x27x27", "size=5", large=True),
    *_passes("bfloat16", "3x256x13x13:last", "size=5", large=True),
    *_passes("float32", "1x2100x9:last", "size=5", large=True),
    *_passes("float32", "2x5x130x150", "size=5 mode=within", large=True),
]
