"""Relayout and LRN beyond the conformance cases: other vector widths, many tiles, rounding, and what is compiled."""

import ml_dtypes
import numpy as np
import pytest

import tapwise as tw
from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.lrn import grid
from tapwise.backends.cpu.relayout import tiles
from tapwise.problems import notation
from tapwise.problems.parsing import parse
from tapwise.problems.relayout import Axis
from tapwise.problems.spec import Spec
from tests.conformance.case import Case
from tests.conformance.cases.relayout import bits
from tests.conformance.checks import check_solution, expected_results, make_data, sampled_solutions
from tests.conformance.venues import Cpu


def check(case, arch="cpu"):
    problem = case.problem("cpu")
    data = make_data(case, problem)
    expected = expected_results(case, data)
    for solution in sampled_solutions(problem, Target(3, arch)):
        check_solution(Cpu(), case, solution, data, expected)


def kernels_of(line):
    return {step.identity for step in next(sampled_solutions(parse(line), Target(2))).steps}


@pytest.mark.parametrize(
    ("arch", "line"),
    [
        ("avx512", "relayout uint8 src=67x131@1,67"),
        ("avx512", "relayout float16 src=2x3x131:last"),
        ("avx512", "relayout float32 src=2x5x131 dst=2x5x131:last"),
        ("neon", "relayout float64 src=37x67@1,37"),
        ("neon", "relayout uint8 src=2x3x131 dst=2x3x131:last"),
        ("neon", "lrn_backward dy=2x37x5:last x=2x37x5:last size=5 alpha=0.9"),
    ],
)
def test_other_vector_widths(arch, line):
    check(Case(line, bits) if line.startswith("relayout") else Case(line), arch)


def random_copy(rng, dtype, elements, least):
    """Permuted on both sides, with some gaps and reversed axes."""
    rank = rng.integers(2, 6)
    shape = [max(least, round(elements**share)) for share in rng.dirichlet(np.ones(rank))]

    def side():
        padded = Spec([size + (rng.random() < 0.15) for size in shape], dtype).dense(order=rng.permutation(rank))
        strides = [-stride if rng.random() < 0.15 else stride for stride in padded.strides]
        return notation.write_spec(Spec(shape, dtype, strides), dtype)

    return f"relayout {dtype} src={side()} dst={side()}"


@pytest.mark.parametrize("seed", range(24))
def test_random_copies_of_many_tiles(seed):
    dtype, least = ("V3", 2) if seed % 2 else ("float32", 8)  # shorter axes would each compile a block
    check(Case(random_copy(np.random.default_rng(seed), dtype, 60_000, least), bits))


@pytest.mark.parametrize("seed", range(24, 48))
def test_random_streamed_copies(seed, all_results_are_large):
    test_random_copies_of_many_tiles(seed)


@pytest.mark.parametrize(
    "line",
    [
        "uint8 src=70x300@1,4096",
        "float32 src=2x3x9001 dst=2x3x9001:last:unaligned",
        "float32 src=2x3x9001:last",
        "float32 src=3x50001@50100,1",
    ],
)
def test_streamed_copies(line, all_results_are_large):
    check(Case(f"relayout {line}", bits))


def test_rows_that_collide_in_the_cache():
    check(Case("relayout uint8 src=300x70@1,4096", bits))


@pytest.mark.parametrize("src", ["5x40000@1,0", "3x70x9@1,3,0"])
def test_a_broadcast_source(src):
    check(Case(f"relayout float32 src={src}", bits))


def test_tiles_cover_a_side_once_and_none_is_too_short():
    rng = np.random.default_rng(0)
    for _ in range(500):
        axes = [Axis(int(size), 0, 0) for size in rng.integers(2, 90, rng.integers(1, 4))]
        wanted, least = int(2 ** rng.uniform(0, 9)), int(rng.integers(1, 65))
        side = tiles.cut(axes, wanted, least)
        covered = (side.pieces.size - 1) * side.count + side.last_count
        assert covered * tiles.extent(side.beyond) == tiles.extent(axes)
        assert side.pieces.size >= 1
        assert side.last_count >= min(least, tiles.extent(axes))
        assert len(side.offsets("src").values) == side.longest


@pytest.mark.parametrize(
    ("value", "nearest"),
    [(np.float64(1 + 2**-8 + 2**-40), 1 + 2**-7), (np.int32(2**30 + 2**22 + 1), 2**30 + 2**23)],
)
def test_a_conversion_rounds_once(value, nearest):
    """Each value is just past a tie in bfloat16, and exactly on it if rounded to float32 first."""
    dst = np.empty(19, ml_dtypes.bfloat16)
    tw.relayout(np.full(19, value), dst)
    np.testing.assert_array_equal(dst.astype(np.float64), nearest)


@pytest.mark.parametrize("seed", range(24))
def test_lrn_windows_cross_tiles(seed, monkeypatch):
    for name, value in {"TILE_ELEMENTS": 100, "TILE_COLUMNS": 40, "WINDOWS_PER_TILE": 1}.items():
        monkeypatch.setattr(grid, name, value)
    rng = np.random.default_rng(seed)
    axes = 1 + seed % 3
    shape = [2, rng.integers(1, 12), *rng.integers(1, 12, axes - 1), rng.integers(1, 150)]
    x, (before, after) = "x".join(map(str, shape)), rng.integers(0, 5, 2)
    settings = f"size={before},{after} alpha=2 beta={rng.choice([0.75, 0.4])} mode={('across', 'within')[seed % 2]}"
    check(Case(f"lrn x={x} y={x} {settings} blend=2,0.5"))
    check(Case(f"lrn_backward dy={x} x={x} dx={x} {settings} blend=2,0.5"))


def test_the_common_power_is_accurate_at_every_magnitude():
    x = np.exp2(np.linspace(-70, 63, 20_000)).astype(np.float32).reshape(1, 1, -1)
    squares = (x * x).astype(np.float64)  # subnormal for the smallest
    np.testing.assert_allclose(tw.lrn(x, 1, alpha=1, k=0), x * squares**-0.75, rtol=1e-5)


@pytest.mark.parametrize(
    "line",
    [
        "lrn x={n}x96x{h}x{w} size=5",
        "lrn_backward dy={n}x96x{h}x{w}:last x={n}x96x{h}x{w}:last size=5",
        "relayout src={n}x96x{h}x{w}:last",
        "relayout uint8 src={n}x3x{h}x{w}:last dst={n}x3x{h}x{w}:float16",
    ],
)
def test_a_new_size_compiles_nothing(line):
    assert kernels_of(line.format(n=1, h=13, w=11)) == kernels_of(line.format(n=6, h=256, w=512))
