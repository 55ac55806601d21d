"""The GPU kernels compile for each supported architecture, and fit its shared memory."""

import os
import subprocess
import sys

import pytest

from tapwise.backends.algorithm import Target
from tapwise.backends.schedule import View

TARGETS = {
    "sm_80": Target(108, "sm_80", 163 * 1024),
    "sm_90": Target(132, "sm_90", 227 * 1024),
    "gfx942": Target(304, "gfx942", 64 * 1024),
}


@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_compile(arch):
    # In a process of its own, as Triton cannot both interpret and compile in one.
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-m", __name__, arch], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def essence(step):
    """What sways a kernel's instructions and shared memory. Steps that differ only in layout are compiled once."""
    types = tuple((name, value.spec.dtype) for name, value in step.arguments.items() if isinstance(value, View))
    return step.kernel, types, *map(step.arguments.get, ("TILE", "FUNCTION", "ACTIVATION"))


def compile_all(target):
    from tapwise.backends.gpu import triton_private
    from tests.conformance.cases import CASES
    from tests.conformance.checks import sampled_solutions

    variants, compiled_algorithms, all_algorithms = {}, set(), set()
    for case in CASES:
        for solution in sampled_solutions(case.problem("cuda"), target._replace(tf32=case.tf32)):
            if not solution.problem.is_empty:
                all_algorithms.add(type(solution.algorithm))
            if case.portable:
                compiled_algorithms.add(type(solution.algorithm))
                variants |= {essence(step): (step.variant, case) for step in solution.steps}
    assert all_algorithms <= compiled_algorithms, f"no portable case for {all_algorithms - compiled_algorithms}"
    for variant, case in variants.values():
        used = triton_private.shared_bytes(triton_private.compile_variant(variant))
        assert used <= target.shared_bytes, f"{variant.kernel.__name__} needs {used} bytes of shared memory for {case}"


if __name__ == "__main__":
    compile_all(TARGETS[sys.argv[1]])
