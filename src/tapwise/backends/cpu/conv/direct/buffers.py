"""What the kernels with positions in their lanes are told of a task's channels and of its thread's memory."""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.direct.boxes import Boxes, Lines
from tapwise.backends.cpu.conv.direct.division import DirectLayer, Division
from tapwise.backends.cpu.conv.direct.staging import SPAN_WORDS
from tapwise.backends.cpu.storage import Table
from tapwise.backends.schedule import Schedule


class Channels(NamedTuple):
    """Groups are taken in bundles, a group's inputs in chunks, and its outputs in strips."""

    groups: int
    inputs: int
    outputs: int
    bundle: int
    chunk: int
    strip: int
    bundles: int
    chunks: int
    strips: int

    @classmethod
    def of(cls, layer: DirectLayer, division: Division) -> "Channels":
        totals = layer.sizes.groups, layer.sizes.group_inputs, layer.sizes.group_outputs
        parts = division.groups, division.inputs, division.outputs
        return cls(*totals, *parts, *(-(-total // part) for total, part in zip(totals, parts, strict=True)))


class Buffers(NamedTuple):
    """Each thread has a patch of x, then a box of y or dy, and apart from these the spans of their lines."""

    inputs: Lines
    outputs: Lines
    starts: Table
    vectors: int
    numbers: Any
    thread_numbers: int
    patch_numbers: int
    spans: Any
    thread_spans: int

    @classmethod
    def create(
        cls, schedule: Schedule, layer: DirectLayer, boxes: Boxes, division: Division, workers: int, tile_vectors: int
    ) -> "Buffers":
        inputs, outputs = boxes.input_lines(), boxes.output_lines(tile_vectors)
        patch, box = (
            -(-division.groups * channels // layer.lanes) * layer.lanes * lines.pitch
            for channels, lines in ((division.inputs, inputs), (division.outputs, outputs))
        )
        words = (inputs.count + 2 * outputs.count) * SPAN_WORDS + 16  # threads keep off each other's cache lines
        numbers, spans = (
            schedule.scratch((workers, patch + box), layer.dtype),
            schedule.scratch((workers, words), "int64"),
        )
        starts = boxes.vector_starts(tile_vectors)
        return cls(inputs, outputs, starts, boxes.vectors, numbers, patch + box, patch, spans, words)


@simd.routine
def own_buffers(buffers, worker):
    """A thread's patch, its box, and the spans of each."""
    patch, spans = buffers.numbers + worker * buffers.thread_numbers, buffers.spans + worker * buffers.thread_spans
    return patch, patch + buffers.patch_numbers, spans, spans + buffers.inputs.count * SPAN_WORDS
