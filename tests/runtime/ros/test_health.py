"""The status that the node publishes on /diagnostics."""

from edgeseg.runtime.ros import health


def test_status_distinguishes_frame_error_from_timeout(monkeypatch):
    monitor = health.HealthMonitor()
    monitor.record_frame(0.02)
    monitor.record_error("a bad frame")
    level, message, values = monitor.get_status(dropped_count=4)
    assert (level, message) == (health.WARN, "a bad frame")
    assert (values["dropped"], values["refused"], values["worst_age_ms"]) == ("4", "1", "20.0")
    assert monitor.get_status(4).level == health.OK
    monkeypatch.setattr(health, "FRAME_TIMEOUT_SECONDS", 0)
    assert monitor.get_status(4).level == health.ERROR
