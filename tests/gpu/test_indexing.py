"""Index arithmetic: multiply-and-shift division, 64-bit indices, and what a change of size recompiles."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tapwise as tw
from tapwise.backends.algorithm import Target
from tapwise.backends.gpu import indexing, launch
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tapwise.problems.parsing import parse
from tests.conformance.case import Case
from tests.conformance.checks import check_solution, expected_results, make_data, sampled_solutions
from tests.conformance.venues import VENUES

VENUE = VENUES.get("gpu") or VENUES["interpreter"]


@triton.jit
def divide_each(dividends, sizes, multipliers, shifts, quotients):
    i = tl.arange(0, 4096)
    by = indexing.Divisor(tl.load(sizes + i), tl.load(multipliers + i), tl.load(shifts + i))
    tl.store(quotients + i, indexing.divide(tl.load(dividends + i), by))


def test_division_is_exact_up_to_the_largest_index():
    rng = np.random.default_rng(0)
    sizes = np.maximum(
        2 ** rng.integers(0, 31, 4096) * rng.choice([1, 1.37, 1.99], 4096) + rng.integers(-1, 2, 4096), 1
    )
    sizes = sizes.astype(np.int64)
    # Just under and at a multiple is where a multiplier that is slightly off shows.
    dividends = (2**31 - 1) // sizes * sizes - rng.integers(0, 2, 4096)
    columns = [dividends, *zip(*map(indexing.divisor, sizes.tolist()), strict=True), np.zeros(4096)]
    tensors = [torch.tensor(c, dtype=torch.int32, device="cuda" if "gpu" in VENUES else "cpu") for c in columns]
    divide_each[(1,)](*tensors)
    np.testing.assert_array_equal(tensors[-1].cpu(), dividends // sizes)


@pytest.mark.parametrize(
    "line",
    [
        "clear float32 dst=2500",
        "relayout float32 src=131",
        "relayout float32 src=5x7x6@1,-40,5 dst=3x10x7@-1,30,4",
        "relayout float16 src=2x3x5x40 dst=2x3x5x40:last",
        "binary float32 a=2x5x12 b=5x1 op=add",
        "lrn_backward float32 dy=2x8x3:last x=2x8x3:last size=3 alpha=1",
        "lrn float32 x=2x2x3x4 size=2 alpha=1 mode=within",
    ],
)
def test_wide_indices_give_the_same_results(line, monkeypatch):
    monkeypatch.setattr(launch, "_INT32_REACH", 0)
    case = Case(line)
    problem = case.problem("cuda")
    data = make_data(case, problem)
    for solution in sampled_solutions(problem, VENUE.target(case)):
        check_solution(VENUE, case, solution, data, expected_results(case, data))


@pytest.mark.parametrize(
    "line",
    [
        "activation float16 x={0} kind=gelu",
        "binary float16 a={0}:last b=96x1x1 op=add",
        "relayout float16 src={0} dst={0}:last",
        "lrn float16 x={0} size=5",
        "lrn_backward float16 dy={0}:last x={0}:last size=5",
    ],
)
def test_a_new_batch_or_image_size_compiles_nothing(line):
    def variants(shape):
        solution = chooser.choose(parse(line.format(shape), device="cuda"), Options(), Target(132, "sm_90"))
        return [step.variant for step in solution.steps]

    assert variants("32x96x55x55") == variants("17x96x101x77") == variants("200x96x27x27")
    if line.startswith("lrn"):
        assert variants("1x96x55x55") == variants("32x96x55x55")


@pytest.mark.gpu
def test_arrays_of_more_than_2_to_the_31_elements():
    x = torch.empty(3, 16, 7000, 6400, dtype=torch.float16, device="cuda").normal_()
    end = x[-1:, :, -2:]
    assert torch.equal(tw.permute(x, (0, 2, 3, 1))[-1:, -2:], end.permute(0, 2, 3, 1))
    assert torch.equal(tw.activation(x, "relu")[-1:, :, -2:], end.relu())
    assert torch.equal(tw.binary(x, x[:1], "max")[-1:, :, -2:], end.maximum(x[:1, :, -2:]))
    expected = torch.nn.functional.local_response_norm(end.float(), 5, alpha=1)
    torch.testing.assert_close(tw.lrn(x, 5, alpha=1)[-1:, :, -2:], expected.half())
