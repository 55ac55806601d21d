"""The arithmetic of all three passes. A vector's lanes are channels, so no lane ever meets another.

A strip is a few targets of one row, held in registers. A run of up to four taps slides along it: each source that is
loaded serves all of them. The forward and backward-data passes sum into the strip, and backward-filter into the taps.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import Isa
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.emit import I64
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.problems import dtypes

MOST_TAPS = 4  # in a run
NARROWER = (8, 7, 4, 2, 1)  # the widths of strip that are compiled, beside the widest
CHAINS = 8  # independent sums that keep two FMA units with a latency of four cycles busy


class Shape(NamedTuple):
    """Each field is a `Constant`."""

    LANES: Any
    WIDEST: Any
    SUMS_TAPS: Any

    @classmethod
    def of(cls, isa: Isa, dtype: str, sums_taps: bool) -> "Shape":
        widest = 10 if isa.registers == 16 else 14  # leaves room for a run and a source
        return cls(*map(Constant, (isa.lanes(dtype), widest, sums_taps)))


class Strip(NamedTuple):
    """An entry of a row's program, which starts with their count. Strips of one phase share their runs."""

    phase: Any  # the first column of its phase
    done: Any  # steps from there to the strip, in the target and in the source
    width: Any
    runs: Any  # from the start of the program
    run_count: Any


class Run(NamedTuple):
    """Taps whose sources are one step apart."""

    column: Any  # of the first source for the first strip
    tap: Any
    taps: Any
    low: Any  # the steps from `column` at which the image starts and ends
    high: Any


class Operand(NamedTuple):
    """Where a row of the source, of the target or of the taps starts, and its strides."""

    start: Any
    turn: int
    last_turn: int  # the offset that no turn goes beyond
    column: int
    step: int  # within a strip or a run


class Clamp(NamedTuple):
    applies: int
    floor: Any
    ceiling: Any


class Lookahead(NamedTuple):
    """What each strip prefetches."""

    distance: int  # in steps; 0 turns it off
    lines: int  # the last lines of the source, which the row before did not read
    columns: int  # of the source in each step


class Row(NamedTuple):
    """All that a row's program needs. Each strip is run in several turns: for further vectors, or further rows."""

    source: Operand
    target: Operand
    taps: Operand
    clamp: Clamp
    lookahead: Lookahead
    bias: int  # its offset from the taps
    lines: Any  # for each row of the kernel that is in the image: an offset into the source, and one into the taps
    line_count: int
    turns: int


@simd.outlined
def run_row(program, row, shape):
    _run_program(program, row, shape)


@intrinsic
def _run_program(typingctx, program, row, shape):
    """Emitted directly: as routines, its two dozen variants are slow to compile, and LLVM does not unroll them all."""

    def generate(context, builder, signature, arguments):
        fields = zip(row, cgutils.unpack_tuple(builder, arguments[1]), strict=True)
        values = [
            of.instance_class(*cgutils.unpack_tuple(builder, value)) if isinstance(of, types.BaseTuple) else value
            for of, value in fields
        ]
        pointer, known = row[0][0], Shape(*(field.value for field in shape))
        function = typingctx.resolve_value_type(simd.prefetch)
        prefetch = context.get_function(function, function.get_call_type(typingctx, (pointer, types.int64), {}))
        _Emitter(builder, Row(*values), known, pointer.dtype, prefetch).program(arguments[0])

    return types.none(program, row, shape), generate


class _Emitter:
    """`held` and `run` are registers: the strip's targets and the run's taps."""

    def __init__(self, builder: ir.IRBuilder, row: Row, shape: Shape, dtype: str, prefetch: Any) -> None:
        self.builder, self.row, self.shape, self.dtype, self.prefetch = builder, row, shape, dtype, prefetch
        self.vector = ir.VectorType(row.source.start.type.pointee, shape.LANES)

    def program(self, program: ir.Value) -> None:
        builder = self.builder
        with cgutils.for_range(builder, builder.load(program)) as entry:
            strip = Strip(*self._words(builder.gep(program, [I64(1)]), entry.index, len(Strip._fields)))
            runs = builder.gep(program, [strip.runs])
            for width in self._cases(strip.width, (self.shape.WIDEST, *NARROWER)):
                with cgutils.for_range(builder, self.row.turns) as turn:
                    self._strip(strip._replace(width=width, runs=runs), turn.index)

    def _strip(self, strip: Strip, turn: ir.Value) -> None:
        builder, row = self.builder, self.row
        source, target, taps = (self._turned(operand, turn) for operand in row[:3])
        source, bias = self._at(source, strip.done, row.source.step), builder.gep(taps, [row.bias])
        target = self._at(self._at(target, strip.phase, row.target.column), strip.done, row.target.step)
        if strip.width > MOST_TAPS:
            with self._if_any(builder.mul(row.lookahead.distance, strip.run_count)):
                self._prefetch(source, target, strip.runs, turn, strip.width)
        held = self._open(target, bias, strip.width)
        with cgutils.for_range(builder, strip.run_count) as entry:
            run = Run(*self._words(strip.runs, entry.index, len(Run._fields)))
            before, below = (self._ones(builder.sub(edge, strip.done)) for edge in (run.low, run.high))
            inside = builder.xor(before, below)
            starts = self._at(source, run.column, row.source.column), self._at(taps, run.tap, row.taps.column)
            with self._if_any(inside, likely=True):
                for count in self._cases(run.taps, range(MOST_TAPS, 0, -1)):
                    self._slide(held, *starts, count, inside)
        if not self.shape.SUMS_TAPS:
            self._close(held, target)

    def _open(self, target: ir.Value, bias: ir.Value, width: int) -> list[ir.Value]:
        if not self.shape.SUMS_TAPS:
            return self._registers([self._load(bias)] * width)
        values = [self._load(at) for at in self._walk(target, self.row.target.step, width)]
        self._add_to(bias, functools.reduce(self.builder.fadd, values))
        return self._registers(values)

    def _slide(self, held: list[ir.Value], source: ir.Value, tap: ir.Value, count: int, inside: ir.Value) -> None:
        builder, row, sums_taps = self.builder, self.row, self.shape.SUMS_TAPS
        with cgutils.for_range(builder, row.line_count) as line:
            source_offset, tap_offset = self._words(row.lines, line.index, 2)
            taps = [self._at(builder.gep(tap, [tap_offset]), I64(index), row.taps.step) for index in range(count)]
            run = self._registers([self.vector(None) if sums_taps else self._load(at) for at in taps])
            sources = self._walk(builder.gep(source, [source_offset]), row.source.step, len(held) + count - 1)
            for place, at in enumerate(sources):
                # Measured to cost nothing beside the products, so strips at an edge need no code of their own.
                with self._if_any(builder.and_(inside, I64(1 << place)), likely=True):
                    value = self._load(at)
                    for index in range(max(place - len(held) + 1, 0), min(place + 1, count)):
                        pair = held[place - index], run[index]
                        factor, sums = pair if sums_taps else reversed(pair)
                        builder.store(emit.call(builder, "fmuladd", value, *map(builder.load, (factor, sums))), sums)
            if sums_taps:
                for sums, at in zip(run, taps, strict=True):
                    self._add_to(at, builder.load(sums))

    def _close(self, held: list[ir.Value], target: ir.Value) -> None:
        builder, clamp = self.builder, self.row.clamp
        with self._if_any(clamp.applies):
            for passes, bound in ("<", clamp.floor), (">", clamp.ceiling):
                limit = emit.broadcast(builder, bound, self.shape.LANES)
                for sums in held:
                    value = builder.load(sums)
                    builder.store(builder.select(builder.fcmp_ordered(passes, value, limit), limit, value), sums)
        for sums, at in zip(held, self._walk(target, self.row.target.step, len(held)), strict=True):
            self._store(at, builder.load(sums))

    def _prefetch(self, source: ir.Value, target: ir.Value, runs: ir.Value, turn: ir.Value, width: int) -> None:
        """The turns whose vectors lie in one cache line each ask for a share of the strip's columns."""
        builder, row, lookahead = self.builder, self.row, self.row.lookahead
        sharing = max(CACHE_LINE // (self.shape.LANES * dtypes.ITEMSIZE[self.dtype]), 1)
        share = -(-width // sharing)
        first = builder.add(lookahead.distance, builder.mul(builder.urem(turn, I64(sharing)), I64(share)))
        self._fetch(self._at(target, first, row.target.step), row.target.step, share)
        source = self._at(self._at(source, builder.load(runs), row.source.column), first, row.source.step)
        stale = builder.sub(row.line_count, emit.call(builder, "smin", row.line_count, lookahead.lines))
        with cgutils.for_range(builder, row.line_count, start=stale) as line:
            start = builder.gep(source, self._words(row.lines, line.index, 2)[:1])
            with cgutils.for_range(builder, lookahead.columns) as column:
                self._fetch(self._at(start, column.index, row.source.column), row.source.step, share)

    def _fetch(self, pointer: ir.Value, step: ir.Value, count: int) -> None:
        for at in self._walk(pointer, step, count):
            self.prefetch(self.builder, [at, I64(0)])

    def _ones(self, count: ir.Value) -> ir.Value:
        """A mask of the first `count` sources under the widest strip."""
        count = emit.call(self.builder, "smin", count, I64(self.shape.WIDEST + MOST_TAPS - 1))
        return self.builder.sub(self.builder.shl(I64(1), emit.call(self.builder, "smax", count, I64(0))), I64(1))

    def _if_any(self, bits: ir.Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(self.builder.icmp_signed("!=", bits, I64(0)), likely)

    def _registers(self, values: list[ir.Value]) -> list[ir.Value]:
        return [cgutils.alloca_once_value(self.builder, value) for value in values]

    def _cases(self, value: ir.Value, cases: Iterable[int]) -> Iterator[int]:
        """What is emitted in each turn of a loop over this runs only if `value` is that case."""
        after = self.builder.append_basic_block()
        for case in cases:
            with self.builder.if_then(self.builder.icmp_signed("==", value, I64(case))):
                yield case
                self.builder.branch(after)
        self.builder.unreachable()
        self.builder.position_at_end(after)

    def _walk(self, pointer: ir.Value, step: ir.Value, count: int) -> Iterator[ir.Value]:
        """Each step is hidden from LLVM, which would compute all their multiples ahead of the loops and spill them."""
        yield pointer
        for _ in range(count - 1):
            moved = self.builder.gep(pointer, [step])
            pointer = self.builder.asm(ir.FunctionType(moved.type, [moved.type]), "", "=r,0", [moved], side_effect=True)
            yield pointer

    def _turned(self, operand: Operand, turn: ir.Value) -> ir.Value:
        offset = emit.call(self.builder, "smin", self.builder.mul(turn, operand.turn), operand.last_turn)
        return self.builder.gep(operand.start, [offset])

    def _at(self, pointer: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def _words(self, table: ir.Value, index: ir.Value, count: int) -> list[ir.Value]:
        """An entry of a table whose entries are `count` long."""
        entry = self._at(table, index, I64(count))
        return [self.builder.load(self.builder.gep(entry, [I64(word)])) for word in range(count)]

    def _load(self, at: ir.Value) -> ir.Value:
        return emit.read(self.builder, at, self.dtype, self.shape.LANES)

    def _store(self, at: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(at, self.vector.as_pointer()), align=1)

    def _add_to(self, at: ir.Value, value: ir.Value) -> None:
        self._store(at, self.builder.fadd(self._load(at), value))
