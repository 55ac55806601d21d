import numpy as np
import pytest
import torch

import tapwise as tw
from tapwise.problems.parsing import parse
from tests.accuracy import assert_close
from tests.api.common import IMAGE, deform, layer, randn

X = tw.Spec(IMAGE, "float32")


def spec_of(tensor):
    return tw.Spec(tensor.shape, tensor.dtype, tensor.stride(), tensor.device)


@pytest.mark.parametrize(
    ("function", "arrays", "settings"),
    [
        (tw.lrn, 1, {"size": 5, "layout": "NHWC"}),
        (tw.lrn_backward, 2, {"size": 5}),
        (tw.activation, 1, {"kind": tw.Activation("elu", 2)}),
        (tw.activation_backward, 2, {"kind": "silu"}),
        (tw.binary, 2, {"op": "mul", "scales": [2, 3]}),
        (tw.permute, 1, {"axes": (0, 2, 3, 1)}),
    ],
)
def test_a_plan_from_specs_does_what_the_function_does(function, arrays, settings):
    plan = tw.plan(function, *[X] * arrays, **settings)
    candidates = tw.algorithms(function, *[X] * arrays, **settings)
    assert (plan.algorithm, plan.attributes, plan.workspace_bytes, None) in candidates
    assert candidates[-1].name == "reference" and "naive" in candidates[-1].attributes
    assert parse(str(plan.problem)) == plan.problem and str(plan.problem) in repr(plan)

    tensors = [randn(*IMAGE, seed=seed) for seed in range(arrays)]
    expected = function(*tensors, **settings)
    assert torch.equal(plan(*tensors), expected)
    np.testing.assert_array_equal(plan(*(tensor.numpy() for tensor in tensors)), expected.numpy(), strict=True)


def test_a_relayout_plan_takes_its_destination_as_the_function_does():
    src, dst = np.arange(6).astype("M8[s]").reshape(2, 3).T, np.zeros(6, "M8[s]")
    plan = tw.plan(tw.relayout, src, tw.Spec((6,), dst.dtype))
    assert plan(src, dst) is plan(src, dst=dst) is dst
    np.testing.assert_array_equal(dst, src.ravel())
    with pytest.raises(tw.ArgumentError, match="dst has dtype"):
        plan(src, np.zeros(6, "S8"))


def test_declined_algorithms_give_their_reasons():
    candidates = {c.name: c.declined for c in tw.algorithms(tw.permute, X, (0, 2, 3, 1))}
    assert list(candidates) == ["copy", "pitched", "runs", "transpose", "gather", "reference"]
    assert candidates["copy"] and candidates["transpose"] is None
    with tw.options(exclude={"naive"}):
        assert "naive" in tw.algorithms(tw.permute, X, (0, 2, 3, 1))[-1].declined


def test_the_callers_workspace_and_out(device):
    x, offset, w, bias, mask = layer(device)
    plan = tw.plan(tw.deform_conv, *map(spec_of, (x, offset, w, bias)), mask=spec_of(mask), padding=1)
    memory = torch.full((plan.workspace_bytes + 65,), 255, dtype=torch.uint8, device=device)
    out = x.new_full((2, 8, 6, 7), torch.nan)
    assert plan(x, offset, w, bias, mask=mask, out=out, workspace=memory[1:-64]) is out
    assert_close(out, deform(x, offset, w, bias, mask), "float32")
    assert memory[0] == 255 and (memory[-64:] == 255).all() and (memory != 255).any()
    assert torch.equal(plan(x, offset, w, bias, mask=mask, workspace=memory), out)


def test_a_plan_keeps_its_options_and_blend_and_is_not_differentiable():
    with tw.options(algorithm="reference"):
        plan = tw.plan(tw.activation, X, "identity", out=X, blend=(2, 1))
    x = randn(*IMAGE).requires_grad_()
    y = plan(x, out=x.detach().clone())
    assert plan.algorithm == "reference" and not y.requires_grad
    assert_close(y, 3 * x, "float32")
    with pytest.raises(tw.ArgumentError, match="out is None"):
        plan(x)
    with pytest.raises(tw.ArgumentError, match="requires a gradient"):
        plan(x, out=y.requires_grad_())


def test_the_stride_of_a_unit_axis_does_not_matter():
    plan = tw.plan(tw.activation, tw.Spec((1, 5), "float32"), "relu")
    assert plan(np.arange(5, dtype=np.float32)[None]).tolist() == [[0, 1, 2, 3, 4]]


def test_arguments_that_do_not_fit_the_plan():
    x, offset, w, bias, _ = layer()
    plan = tw.plan(tw.deform_conv, x, offset, w, padding=1)
    workspace = torch.zeros(plan.workspace_bytes + x.nbytes, dtype=torch.uint8)
    inside = workspace[: x.nbytes].view(torch.float32).view(IMAGE)
    out = plan(x, offset, w, out=torch.empty(2, 8, 6, 7), workspace=workspace).zero_()
    for arrays, keywords, message in [
        ((x[:1], offset, w), {}, r"x is .*\(1, 16, 6, 7\).*as planned"),
        ((x.double(), offset, w), {}, "x is .*float64"),
        ((x.contiguous(memory_format=torch.channels_last), offset, w), {}, "x is "),
        ((x, offset), {}, "w is None"),
        ((), {}, "x is of type NoneType"),
        ((x, offset, w, bias), {}, "bias is .*expected None"),
        ((x, offset, w), {"padding": 1}, "only its arrays"),
        ((x, offset, w), {"x": x}, "once each"),
        ((x, offset, w), {"out": out.mT}, "out is "),
        ((x, offset, w), {"workspace": workspace[: plan.workspace_bytes - 1]}, f"at least {plan.workspace_bytes}"),
        ((x, offset, w), {"workspace": workspace.repeat(2)[::2]}, "contiguous"),
        ((x, offset, w), {"workspace": workspace.numpy()}, "workspace is of type ndarray"),
        ((inside, offset, w), {"workspace": workspace}, "workspace shares memory with x"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            plan(*arrays, **{"out": out} | keywords)
    assert not out.any()


def test_a_plan_for_a_strided_result_needs_out():
    plan = tw.plan(tw.activation, tw.Spec((5,), "float32"), "relu", out=tw.Spec((5,), "float32", (2,)))
    with pytest.raises(tw.ArgumentError, match="out is None"):
        plan(np.ones(5, np.float32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((np.sum, X), "expected one of.*tw.lrn"), ((tw.lrn, X), "size"), ((tw.lrn, [1], 5), "x is of type list")],
)
def test_calls_that_cannot_be_planned(arguments, message):
    for function in tw.plan, tw.algorithms:
        with pytest.raises(tw.ArgumentError, match=message):
            function(*arguments)
