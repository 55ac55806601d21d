"""What the conformance suite cannot show of the GPU's deformable convolution."""

import pytest
import torch
import torchvision

import tapwise as tw
from tapwise.backends.gpu import launch
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tapwise.problems.parsing import parse
from tapwise.torch import deform_conv2d
from tests.accuracy import assert_close
from tests.conformance.cases.deform import CASES
from tests.conformance.checks import check_solution, expected_results, make_data, sampled_solutions
from tests.conformance.test_portability import TARGETS
from tests.conformance.venues import VENUES

ALGORITHMS = ["columns", "fused"]


def layer(n, c, k, height, width, dtype=torch.float16):
    generator = torch.Generator("cuda").manual_seed(0)
    shapes = (n, c, height, width), (n, 18, height, width), (k, c, 3, 3), (n, 9, height, width)
    x, offset, w, mask = (torch.randn(shape, generator=generator, device="cuda", dtype=dtype) for shape in shapes)
    return x, offset, w / (3 * c**0.5), mask


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("operator", ["deform_conv", "deform_conv_backward"])
def test_new_image_sizes_stop_compiling(algorithm, operator):
    def variants(sizes):
        found = set()
        for n, height, width in sizes:
            size = f"{height}x{width}"
            dy = f"dy={n}x128x{size}" if "backward" in operator else ""
            problem = parse(
                f"{operator} float16 cuda x={n}x128x{size} offset={n}x18x{size} w=128x128x3x3 padding=1 {dy}"
            )
            solution = chooser.choose(problem, Options(algorithm=algorithm), TARGETS["sm_90"])
            found |= {step.variant for step in solution.steps}
        return found

    seen = variants((n, height, width) for n in (2, 4) for height in (96, 97, 98, 100) for width in (144, 145, 146))
    assert variants([(2, 104, 152), (4, 101, 151), (2, 115, 158), (4, 92, 167)]) <= seen


@pytest.mark.parametrize("case", [case for case in CASES if case.portable][:2], ids=str)
def test_64_bit_indices_give_the_same_results(case, monkeypatch):
    monkeypatch.setattr(launch, "_INT32_REACH", 0)
    venue = VENUES.get("gpu") or VENUES["interpreter"]
    problem = case.problem("cuda")
    data = make_data(case, problem)
    for solution in sampled_solutions(problem, venue.target(case), thorough=False):
        assert any(step.arguments["LAYER"].wide for step in solution.steps if "LAYER" in step.arguments)
        check_solution(venue, case, solution, data, expected_results(case, data))


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_gradients_of_a_large_image(algorithm):
    def step(function, dtype):
        x, offset, w, mask = inputs = [t.to(dtype).requires_grad_() for t in layer(1, 512, 512, 128, 128)]
        y = function(x, offset, w, padding=1, mask=mask)
        return y, *torch.autograd.grad(y, inputs, x.detach())

    with tw.options(algorithm=algorithm):
        ours = step(deform_conv2d, torch.float32)
    for actual, expected in zip(ours, step(torchvision.ops.deform_conv2d, torch.float64), strict=True):
        assert_close(actual, expected, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_last_image_past_two_billion_elements(algorithm):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    x, offset, w, mask = layer(33, 64, 64, 1024, 1024)

    def passes(x, offset, mask):
        y = tw.deform_conv(x, offset, w, mask=mask, padding=1)
        return y[-1], *(t[-1] for t in tw.deform_conv_backward_data(x, x, offset, w, mask=mask, padding=1))

    with tw.options(algorithm=algorithm):
        for actual, expected in zip(passes(x, offset, mask), passes(x[-1:], offset[-1:], mask[-1:]), strict=True):
            assert (actual.float() - expected.float()).norm() < 1e-3 * expected.float().norm()


@pytest.mark.gpu
def test_a_batch_invariant_sample_has_the_same_bits_alone():
    x, offset, w, mask = layer(24, 256, 256, 25, 38)
    with tw.options(require={"batch_invariant"}):
        together = tw.deform_conv(x, offset, w, mask=mask, padding=1)
        alone = tw.deform_conv(x[5:6], offset[5:6], w, mask=mask[5:6], padding=1)
    assert torch.equal(together[5:6], alone)
