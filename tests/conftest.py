import os
from unittest import mock

import pytest
import torch

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def no_tuning_results(tmp_path_factory):
    """What the user has tuned must not sway the tests, nor be deleted by them."""
    folder = tmp_path_factory.mktemp("tuning")
    with mock.patch("tapwise.engine.cache.folder", lambda: folder):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
