import pytest

from edgeseg.training import validation


@pytest.fixture
def skip_int8_search(monkeypatch):
    """Omits the INT8 calibration that ends a run, which takes longer than a few training steps."""
    monkeypatch.setattr(validation, "record_int8_config", lambda *_: None)
