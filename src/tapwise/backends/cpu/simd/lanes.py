"""Making vectors, and moving values between their lanes."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.types import Known, Vector, element_of, llvm_type, value_of


@intrinsic
def known(typingctx, literal):
    """An integer literal as a constant that stays one when it is passed to a routine."""
    value = value_of(literal)
    if value is None:
        return None
    return Known(value)(literal), lambda context, builder, signature, arguments: emit.I64(value)


@intrinsic
def splat(typingctx, scalar, lanes):
    if value_of(lanes) is None:
        return None
    result = Vector(element_of(scalar), value_of(lanes))
    return result(scalar, lanes), lambda context, builder, signature, x: emit.broadcast(builder, x[0], result.lanes)


@intrinsic
def zeros(typingctx, like, lanes):
    """A vector of zeros with the elements of `like`: a dtype's name, a pointer, a scalar or a vector."""
    if value_of(lanes) is None or like == types.unicode_type:
        return None
    result = Vector(element_of(like), value_of(lanes))
    return result(like, lanes), lambda context, builder, signature, arguments: llvm_type(result)(None)


@intrinsic
def iota(typingctx, lanes):
    """0, 1, 2, ... as int32."""
    if value_of(lanes) is None:
        return None
    result = Vector(types.int32, value_of(lanes))
    indices = ir.Constant(llvm_type(result), list(range(result.lanes)))
    return result(lanes), lambda context, builder, signature, arguments: indices


@intrinsic
def lane(typingctx, vector, index):
    return vector.element(vector, types.int64), lambda context, builder, signature, x: builder.extract_element(*x)


@intrinsic
def total(typingctx, vector):
    """The sum of a power of two of lanes, as a tree."""

    def generate(context, builder, signature, arguments):
        add = builder.fadd if isinstance(vector.element, types.Float) else builder.add
        sums = arguments[0]
        while half := sums.type.count // 2:
            sums = add(*(emit.shuffle(builder, sums, sums, range(start, start + half)) for start in (0, half)))
        return builder.extract_element(sums, emit.I32(0))

    return vector.element(vector), generate


@intrinsic
def totals(typingctx, vectors, count):
    """The sum of each of the first `count` vectors of a local array, as one vector. Both sizes are powers of two."""
    size, item = value_of(count), vectors.item
    if size is None:
        return None

    def generate(context, builder, signature, arguments):
        def added(first, second, lanes, distance):
            partners = [lane + distance for lane in lanes]
            return builder.fadd(*(emit.shuffle(builder, first, second, picked) for picked in (lanes, partners)))

        parts = [builder.load(place) for place in _places(builder, arguments[0], size)]
        while len(parts) > 1:
            width, pairs = parts[0].type.count, zip(parts[::2], parts[1::2], strict=True)
            if width < size:
                parts = [emit.shuffle(builder, *pair, range(2 * width)) for pair in pairs]
            else:  # neighbours are added within runs of `size` lanes, where shuffles are cheap
                runs = [start + source for start in range(0, width, size) for source in (0, width)]
                parts = [added(*pair, [run + i for run in runs for i in range(0, size, 2)], 1) for pair in pairs]
        sums = parts[0]
        while (half := sums.type.count // 2) >= size:
            sums = added(sums, sums, range(half), half)
        return sums

    return Vector(item.element, size)(vectors, count), generate


@intrinsic
def every(typingctx, vector, step, first):
    """Lanes `first`, `first + step`, ... of `vector`. LLVM must be able to fold `first` to a constant."""
    stride = value_of(step)
    if stride is None:
        return None

    def generate(context, builder, signature, arguments):
        picked = None
        for start in range(stride):
            lanes = emit.shuffle(builder, arguments[0], arguments[0], range(start, vector.lanes, stride))
            picked = builder.select(builder.icmp_signed("==", arguments[2], emit.I64(start)), lanes, picked or lanes)
        return picked

    return Vector(vector.element, vector.lanes // stride)(vector, step, types.int64), generate


@intrinsic
def transpose(typingctx, vectors):
    """Transposes, in place, a local array of as many vectors as each has lanes."""
    size = vectors.item.lanes
    block = min(size, 128 // vectors.item.element.bitwidth)  # x86 shuffles are cheap within 128 bits

    def generate(context, builder, signature, arguments):
        places = _places(builder, arguments[0], size)
        rows = [builder.load(place) for place in places]
        half = block // 2
        zips = [[i - i % block + start + i % block // 2 + size * (i % 2) for i in range(size)] for start in (0, half)]
        for _ in range(block.bit_length() - 1):
            firsts = (row for row in range(size) if row % block < half)
            rows = [emit.shuffle(builder, rows[row], rows[row + half], lanes) for row in firsts for lanes in zips]
        for span in (1 << bit for bit in range(block.bit_length() - 1, size.bit_length() - 1)):
            upper = [size + i - span if i & span else i for i in range(size)]
            lower = [size + i if i & span else i + span for i in range(size)]
            rows = [
                emit.shuffle(builder, rows[r & ~span], rows[r | span], lower if r & span else upper)
                for r in range(size)
            ]
        for place, row in zip(places, rows, strict=True):
            builder.store(row, place)

    return types.none(vectors), generate


def _places(builder: ir.IRBuilder, array: ir.Value, count: int) -> list[ir.Value]:
    return [builder.gep(array, [emit.I64(index)]) for index in range(count)]


@intrinsic
def any_lane(typingctx, mask):
    def generate(context, builder, signature, arguments):
        return emit.call(builder, "vector.reduce.or", arguments[0], result=ir.IntType(1))

    return types.boolean(mask), generate
