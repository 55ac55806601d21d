import pytest

from tapwise.backends.cpu.relayout import outlet


@pytest.fixture
def all_results_are_large(monkeypatch):
    """So that small ones are streamed, and those of 32 KiB bypass the caches."""
    monkeypatch.setattr(outlet, "LEAST_STREAMED", 0)
    monkeypatch.setattr(outlet, "LEAST_BYPASSING", 8 << 10)
