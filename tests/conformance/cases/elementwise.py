import numpy as np

from tapwise.problems.activation import KINDS
from tapwise.problems.elementwise import OPERATIONS
from tests.conformance.case import Case


def _with(*specials, spread=1):
    """Normal data whose `x`, `a` and `b` hold each of `specials`."""

    def data(name, spec, rng):
        values = np.asarray(rng.standard_normal(spec.shape))
        if name in ("x", "a", "b"):
            values *= spread
            values.flat[rng.choice(values.size, len(specials), replace=False)] = specials
        return values

    return data


def _named(name, data):
    data.__name__ = name
    return data


# The kinks of every kind, and all that is not finite.
edges = _named("edges", _with(0.0, -0.0, 1.5, 3, -3, 6, np.inf, -np.inf, np.nan, spread=3))
# Where exp overflows or vanishes in float32.
far = _named("far", _with(89, -89, 105, -105, 300, -300, spread=30))
# Where exp(x) - 1 and its like cancel.
tiny = _named("tiny", _with(spread=1e-5))


def negative(name, spec, rng):
    """The left tail, where log(1 + exp(x)) and 1 + erf(x) cancel."""
    return rng.uniform(-9, -4, spec.shape) if name == "x" else rng.standard_normal(spec.shape)


def masked_infinities(name, spec, rng):
    """As behind sqrt(relu(x)): dy is infinite where the activation is flat, and dx is 0 there."""
    flat = np.arange(spec.size).reshape(spec.shape) % 2 == 0
    return np.where(flat, -4 if name == "x" else np.inf, rng.standard_normal(spec.shape))


def _passes(dtype, kind, data=edges, x="131", dy=None, out=None, blend=None, **flags):
    settings = f"kind={kind}" + (f" blend={blend}" if blend else "")
    y, dx = (f" y={out}", f" dx={out}") if out else ("", "")
    return [
        Case(f"activation {dtype} x={x}{y} {settings}", data, **flags),
        Case(f"activation_backward {dtype} dy={dy or x} x={x}{dx} {settings}", data, **flags),
    ]


def _binary(line, data=edges, **flags):
    return Case(f"binary {line}", data, **flags)


plain = _named("plain", _with())
SCALED = ("clipped_relu,1.5", "leaky_relu,-0.3", "elu,0.4", "tanh,0.6,1.7", "softplus,2,3", "silu,1.7")
POWERS = ("power,1,0.5,2", "power,0,-1,3", "power,2,0.3,0.7", "power,20,1,-1.5")
SMOOTH = ("elu", "sigmoid", "tanh", "softplus", "gelu", "silu")

CASES = [
    # Each formula.
    *(case for kind in (*KINDS, *SCALED, *POWERS) for case in _passes("float32", kind, portable=kind == "gelu")),
    *(case for kind in (*SMOOTH, "power,2,0.3,0.7") for case in _passes("float64", kind)),
    *(case for kind in SMOOTH for case in _passes("float32", kind, far)),
    *(_passes("float32", kind, tiny)[0] for kind in ("elu", "tanh")),
    *(case for kind in ("softplus", "gelu", "sigmoid") for case in _passes("float32", kind, negative)),
    *(_passes("float32", kind, masked_infinities)[1] for kind in ("relu", "clipped_relu", "hardswish")),
    *_passes("float16", "silu", far),
    *_passes("bfloat16", "hardswish", portable=True),
    # Memory: any strides, blending, no axes and no elements.
    *_passes("float16", "silu", x="2x5x3x7:last:unaligned"),
    *_passes("float32", "relu", x="2x19x3x7:last", dy="2x19x3x7"),
    *_passes("float32", "relu", x="5x37@-50,1", dy="5x37@0,0", out="5x37@40,1"),
    *_passes("float32", "relu", x="3x4x11@2,-100,7", out="3x4x11@-1,3,20"),
    *_passes("float32", "tanh", plain, out="131", blend="0.5,2"),
    *_passes("float16", "silu", plain, out="131", blend="-3,0"),
    *_passes("float32", "relu", plain, x="scalar"),
    *_passes("float32", "relu", plain, x="0x3"),
    *_passes("float32", "gelu", x="300007", large=True),
    *_passes("float16", "silu", x="4x96x29x31:last", dy="4x96x29x31", large=True),
    # Binary operations, with each way to broadcast.
    *(_binary(f"float32 a=131 b=131 op={op}", portable=op == "max") for op in OPERATIONS),
    *(_binary(f"float64 a=131 b=131 op={op} scales=0.1,-3") for op in ("add", "min")),
    _binary("bfloat16 a=131 b=131:unaligned op=mul scales=2,0.3"),
    _binary("float16 a=2x5x6x7 b=5x1x1 op=add", plain, portable=True),
    _binary("float16 a=2x24x3x5:last b=1x24x1x1 op=add", plain),
    _binary("float32 a=2x3x9x11:last b=3x1x1 op=mul", plain),
    _binary("float32 a=scalar b=7x19 op=max scales=1,2", plain),
    _binary("float32 a=13x1 b=1x37 op=mul", plain),
    _binary("float32 a=2x1x3x1x5 b=4x1x6x1 op=add", plain),
    _binary("float32 a=19x37 b=19x37@1,19 op=add"),
    _binary("float32 a=5x37@-80,2 b=37@-1 y=5x37@1,-6 op=min blend=0.5,2", plain),
    _binary("float32 a=131 b=131 y=131 op=add blend=2,0"),
    _binary("float32 a=scalar b=scalar op=mul", plain),
    _binary("float32 a=0x3 b=1x3 op=add", plain),
    _binary("float32 a=300007 b=300007 op=add", large=True),
    _binary("float16 a=4x96x29x31 b=96x1x1 op=add", plain, large=True),
    _binary("float32 a=4x96x29x31:last b=4x96x1x1 op=mul", plain, large=True),
]
