"""What follows a convolution's sums: `blend(activation(sums + bias + residual))`."""

from typing import Any

from tapwise.backends.gpu import activations, blending
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv, ConvBackwardData


def arguments(schedule: Schedule, problem: Conv | ConvBackwardData) -> dict[str, Any]:
    """The launch arguments that every kernel with an epilogue has."""
    bias, activation = schedule.get("bias"), problem.activation if isinstance(problem, Conv) else None
    function, coefficients = activations.value(activation, problem.dtype) if activation else (None, None)
    return {
        "bias": bias,
        "bias_stride": bias and bias.spec.strides[0],
        "residual": schedule.get("residual"),
        "coefficients": coefficients,
        "blend": blending.weights(problem.blend, problem.dtype),
        "ACTIVATION": function,
    }
