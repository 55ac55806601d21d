import pytest

from tapwise.backends.cpu.relayout import outlet


@pytest.fixture
def all_results_are_large(monkeypatch):
    """So that small ones are streamed."""
    for name in ("LEAST_STREAMED", "LEAST_STREAMED_PER_THREAD"):
        monkeypatch.setattr(outlet, name, 0)
