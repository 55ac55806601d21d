"""The numerical contract, as one comparison."""

import numpy as np
import torch

TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "tf32": 1e-3, "float16": 1e-3, "bfloat16": 8e-3}


def as_float64(array):
    if isinstance(array, torch.Tensor):
        return array.detach().cpu().double().numpy()
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, precision, label="result"):
    """‖actual − expected‖ / ‖expected‖ is within the contract, and both are non-finite in the same places."""
    actual, expected = as_float64(actual), as_float64(expected)
    assert actual.shape == expected.shape, label
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite, f"{label}: where it is finite")
    error, norm = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    tolerance = TOLERANCE[str(precision).removeprefix("torch.")]
    assert error <= tolerance * norm, f"{label}: error {error:.3g} against a norm of {norm:.3g}"
