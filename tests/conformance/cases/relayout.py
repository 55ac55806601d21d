import numpy as np

from tapwise.problems import notation
from tapwise.problems.spec import Spec
from tests.conformance.case import Case, normal


def bits(name, spec, rng):
    """Any bit pattern, signalling NaNs included, which a copy must not change."""
    if spec.dtype == "bool":
        return normal(name, spec, rng)
    return rng.integers(0, 256, spec.nbytes, np.uint8).view(spec.dtype).reshape(spec.shape)


def small(name, spec, rng):
    """Integers that every type holds exactly."""
    return rng.integers(0 if spec.dtype.startswith(("u", "b")) else -100, 100, spec.shape)


def _permuted(shape, axes):
    return notation.write_spec(Spec(shape, "uint8").permute(*axes), "uint8")


def _moved(dtype, src, dst=None, **flags):
    return Case(f"relayout {dtype} src={src}" + (f" dst={dst}" if dst else ""), bits, **flags)


def _converted(operands, data=normal, **flags):
    return Case(f"relayout {operands}", data, exact=data is small, **flags)


def _random(seed):
    """Both sides are permuted, and have gaps and reversed axes here and there."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 8
    shape = rng.integers(1, round(1500 ** (1 / rank)) + 2, rank).tolist()

    def side():
        padded = Spec([size + (rng.random() < 0.2) for size in shape], "uint8").dense(order=rng.permutation(rank))
        strides = [-stride if rng.random() < 0.2 else stride for stride in padded.strides]
        return notation.write_spec(Spec(shape, "uint8", strides), "uint8")

    return _moved(("float32", "uint8", "float16")[seed % 3], side(), side())


WORDS = ("uint8", "float16", "float32", "int64", "complex128")

CASES = [
    # Plain copies, also where both sides are permuted or reversed alike.
    _moved("float32", "scalar"),
    _moved("float32", "0x5@1,7"),
    _moved("float32", "4099", portable=True),
    _moved("bool", "3x1x67"),
    _moved("uint8", "1031:unaligned"),
    _moved("float16", "2x5x3x7:last", "2x5x3x7:last:unaligned"),
    _moved("complex128", "9x7@-7,-1", "9x7@-7,-1"),
    _moved("V3", "6x35", "10x21"),
    # Pitched rows, short and long, reversed and repeated.
    _moved("float32", "13x64@80,1", portable=True),
    _moved("uint8", "7x301@333,1:unaligned", "7x301@320,1"),
    _moved("float16", "150x3@4,1"),
    _moved("int64", "5x33@-40,1"),
    _moved("float32", "9x37@0,1"),
    # Runs that are contiguous on both sides.
    _moved("bfloat16", _permuted((2, 9, 4, 64), (0, 2, 1, 3)), portable=True),
    _moved("uint8", _permuted((19, 23, 3), (1, 0, 2))),
    _moved("complex64", _permuted((3, 4, 5, 7), (2, 0, 1, 3))),
    _moved("float32", "4x5x37@-40,0,1", "4x5x37@40,-200,1"),
    # Transposes: each word size off the tile grid, whole tiles, batches, and short axes on either side.
    *(_moved(dtype, _permuted((37, 67), (1, 0)), portable=dtype == "float32") for dtype in WORDS),
    _moved("float8_e4m3fn", _permuted((64, 128), (1, 0))),
    _moved("float16", "2x64x4x8", "2x64x4x8:last"),
    _moved("float32", "3x17x5x7:last:unaligned", "3x17x5x7:unaligned"),
    _moved("float32", "2x18x21@-500,1,-20", "2x18x21@600,-25,1"),
    _moved("float32", _permuted((5, 3, 2, 4, 6), (4, 3, 2, 1, 0))),
    *(_moved(dtype, "2x3x9x31:last", portable=dtype == "uint8") for dtype in ("uint8", "float32", "float64")),
    *(_moved(dtype, "2x3x9x31", "2x3x9x31:last") for dtype in ("uint8", "float16", "float32")),
    _moved("float16", "1x4x320:last"),
    # The two arrays' tiles span as many axes in all, but not on the same sides.
    _moved("uint8", _permuted((3, 7, 61, 17, 6), (0, 3, 2, 1, 4))),
    _moved("uint8", _permuted((11, 15, 12, 16, 5), (2, 1, 3, 0, 4))),
    _moved("float32", "3x2x131", "3x2x131:last"),
    _moved("uint8", "1x3x200@800,1,4"),
    # Elements that are no machine word.
    *(_moved(f"V{size}", _permuted((9, 11), (1, 0))) for size in (3, 6, 12, 15, 16)),
    _moved("V5", "4x9@-30,2"),
    # Gathers: no unit stride, broadcasts, and sources that overlap themselves.
    *(_moved(dtype, "11x13@60,3", "11x13@2,30", portable=dtype == "float32") for dtype in WORDS),
    _moved("float32", "301@-1"),
    _moved("float16", "301", "301@-2"),
    _moved("float32", "7x45@0,0"),
    _moved("float32", "7x45@1,0"),
    _moved("uint8", "20x30@1,1"),
    _moved("float32", _permuted((2, 3, 2, 2, 3, 2, 2, 3), (7, 5, 3, 1, 6, 4, 2, 0))),
    # Shapes that differ: with axes in common, then with none.
    _moved("float32", "6x20@1,6", "2x3x4x5@1,2,6,24"),
    _moved("float16", "4x30@32,1", "12x10@11,1"),
    _moved("float32", "2x3@1,2", "3x2@1,3", portable=True),
    _moved("uint8", "5x7x6@1,-40,5", "3x10x7@-1,30,4"),
    _moved("V6", "4x9@10,1", "6x6@7,1"),
    *map(_random, range(16)),
    # Converting and blending on the way, on each of the paths above.
    _converted("float32 src=1031 dst=1031:float16"),
    _converted("float32 src=37x67@1,37 dst=37x67:bfloat16"),
    _converted("bfloat16 src=13x64@80,1 dst=13x64:float32", small),
    _converted("float16 src=2x9x4x8@288,8,72,1 dst=2x9x4x8:float64", small),
    _converted("float64 src=11x13@60,-3 dst=11x13:float16"),
    _converted("uint8 src=2x3x9x31:last dst=2x3x9x31:float16", small, portable=True),
    _converted("float32 src=2x3x9x31 dst=2x3x9x31:last:float16"),
    _converted("float16 src=4x9@10,1 dst=6x6@7,1:float32", small),
    *(_converted(f"{dtype} src=131 dst=131:float32") for dtype in ("bool", "int8", "uint16", "int32", "uint64")),
    _converted("int64 src=5x9@1,5 dst=5x9:float64"),
    _converted("float32 src=1031 dst=1031 blend=0.5,2", small),
    _converted("float16 src=37x67@1,37 dst=37x67 blend=-1,0.25"),
    _converted("float64 src=13x64@80,1 dst=13x64 blend=0.1,0.3"),
    _converted("uint8 src=2x3x9x31:last dst=2x3x9x31:float32 blend=0.00392,0"),
    _converted("float32 src=7x45@0,0 dst=7x45@2,20 blend=1,1", small),
    # Many tiles and threads.
    _moved("uint8", "3000017:unaligned", large=True),
    _moved("float32", "700x513@600,1", large=True),
    _moved("float16", _permuted((4, 300, 8, 64), (0, 2, 1, 3)), large=True),
    _moved("float32", _permuted((1024, 1024), (1, 0)), large=True),
    _moved("bfloat16", "5x96x29x31", "5x96x29x31:last", large=True),
    _moved("float64", _permuted((365, 547, 3), (2, 0, 1)), large=True),
    _moved("uint8", _permuted((3, 270, 480, 3), (0, 3, 1, 2)), large=True),
    _moved("float32", _permuted((8, 7, 7, 16, 7, 7), (3, 2, 0, 5, 1, 4)), large=True),
    _moved("float32", _permuted((70_000, 2, 3), (0, 2, 1)), large=True),
    _moved("float32", "600x701@1,600", "701x600@1,701", large=True),
    _converted("uint8 src=3x3x270x480:last dst=3x3x270x480:float16", small, large=True),
]
