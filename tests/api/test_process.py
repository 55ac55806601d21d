"""What depends on the process: imports, environment variables and forks."""

import pytest
import torch
from torch.utils.data import DataLoader

import tapwise as tw
from tests.api.common import randn, run_python


def test_numpy_users_never_import_pytorch_and_importing_loads_no_compiler():
    code = """
import sys
import numpy as np
import tapwise as tw
assert not {"numba", "llvmlite", "triton", "torch"} & sys.modules.keys()
x, w, offset = (np.ones(shape, np.float32) for shape in [(2, 16, 6, 7), (8, 16, 3, 3), (2, 18, 6, 7)])
y = tw.deform_conv(x, 0 * offset, w, padding=1)
tw.deform_conv_backward_data(y, x, offset, w, padding=1)
tw.deform_conv_backward_filter(y, x, offset, w.shape, padding=1)
tw.relayout(tw.permute(tw.binary(tw.activation(tw.lrn(x, 5), "relu"), x, "add"), (0, 2, 3, 1)), x)
assert not {"triton", "torch"} & sys.modules.keys()
print(y.max())
"""
    assert run_python(code) == "144.0"


def test_tensors_do_not_load_pytorchs_compiler():
    code = """
import sys
import torch
import tapwise.torch
tapwise.torch.local_response_norm(torch.ones(2, 16, 6, 7, requires_grad=True), 5).sum().backward()
print("torch._dynamo" in sys.modules)
"""
    assert run_python(code) == "False"


def test_environment_variables_are_the_defaults():
    code = """
import tapwise as tw
from tapwise.engine.options import current
from tapwise.environment import cache_dir, thread_count
tw.configure(workspace_limit=5)
print(current().algorithm, current().workspace_limit, *sorted(current().require), current().tf32)
print(thread_count(), cache_dir())
"""
    variables = {"ALGORITHM": "reference", "WORKSPACE_LIMIT": "9", "REQUIRE": "naive, deterministic", "TF32": "1"}
    variables |= {"NUM_THREADS": "3", "CACHE_DIR": "kernels"}
    printed = run_python(code, **{f"TAPWISE_{name}": value for name, value in variables.items()})
    assert printed.split() == ["reference", "5", "deterministic", "naive", "True", "3", "kernels"]


@pytest.mark.parametrize(("name", "value"), [("TAPWISE_WORKSPACE_LIMIT", "1GB"), ("TAPWISE_NUM_THREADS", "0")])
def test_a_wrong_variable_is_named(name, value):
    code = """
import numpy as np
import tapwise as tw
try:
    tw.activation(np.ones(3), "relu")
except tw.ArgumentError as error:
    print(error)
"""
    assert run_python(code, **{name: value}).startswith(f"{name} is ")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_after_calls_in_the_parent():
    def transform(batch):
        return tw.lrn(batch[0], 5)

    x, threads = randn(8, 16, 64, 64), torch.get_num_threads()
    expected = transform([x])
    loader = DataLoader([x, x], num_workers=1, collate_fn=transform, multiprocessing_context="fork", timeout=60)
    assert [torch.equal(y, expected) for y in loader] == [True, True]
    assert torch.get_num_threads() == threads
