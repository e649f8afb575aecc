import pytest

from edgeseg.runtime.streaming.sources import live


@pytest.fixture
def shorten_read_timeout(monkeypatch):
    monkeypatch.setattr(live, "READ_TIMEOUT_SECONDS", 1.0)
