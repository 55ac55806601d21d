"""`torch.onnx.export`, checked by running onnxruntime."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

import tapwise as tw
from tapwise.ops.autograd import formulas
from tapwise.problems.activation import KINDS
from tests.api.common import randn
from tests.api.ecosystem import (
    Network,
    assert_all_close,
    installed,
    on_the_reference,  # noqa: F401  (a fixture)
)

pytestmark = pytest.mark.filterwarnings("ignore")


def exported_operators(model, example, *others):
    """Exports with a dynamic batch and image, and compares onnxruntime's results on all images with the model's."""
    sizes = {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    program = torch.onnx.export(model.eval(), (example,), dynamic_shapes=[sizes], optimize=False, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for x in example, *others:
        expected = model(x)
        assert_all_close(session.run(None, {"x": x.numpy()}), expected if isinstance(expected, tuple) else [expected])
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    return {node.op_type for node in program.model_proto.graph.node}


def test_an_installed_model_exports_to_the_standard_operators():
    with installed():
        operators = exported_operators(Network(), randn(2, 4, 9, 7), randn(1, 4, 6, 12))
    assert {"Conv", "ConvTranspose", "DeformConv", "LRN"} <= operators


class Explicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.bias = nn.Parameter(randn(4, 2, 2, 3)), nn.Parameter(randn(4))

    def forward(self, x):
        w, bias, last = self.w, self.bias, tw.permute(x, (0, 2, 3, 1))
        fields = x.repeat(1, 6, 1, 1)
        return (
            tw.conv(last, w, bias, padding="causal", groups=2, flip=True, residual=last, layout="NHWC"),
            tw.conv(x, w, padding="same", stride=2, groups=2, activation=tw.Activation("leaky_relu", 0.2)),
            tw.conv_transpose(x, w, bias, stride=3, padding=((1, 0), (0, 2)), output_padding=(2, 1), groups=2),
            tw.deform_conv(x, fields, w, mask=fields[:, :12], padding="same", groups=2),
            tw.lrn(x[:, :, 0], 3, alpha=0.9, k=2.0),
            tw.binary(tw.lrn(x, 4, alpha=0.9), tw.lrn(x, 2, alpha=0.9, mode="within"), "max", scales=(1, 2)),
        )


def test_the_explicit_functions_export_with_all_their_settings():
    operators = exported_operators(Explicit(), randn(2, 4, 9, 7), randn(3, 4, 6, 12))
    assert {"Conv", "ConvTranspose", "DeformConv", "LRN"} <= operators


@pytest.mark.parametrize("kind", KINDS)
def test_the_formula_that_an_activation_is_exported_as(kind):
    activation = tw.Activation(kind, *[2.0] * len(tw.Activation(kind).coefficients))
    x = 3 * randn(50)
    assert_all_close([formulas.ACTIVATIONS[kind](x, *activation.coefficients)], [tw.activation(x, activation)])
