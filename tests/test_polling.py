import threading
import time
from unittest.mock import Mock

from oddmill.polling import PeriodicThread, poll_until


def test_poll_until_returns_first_true_result():
    assert poll_until(Mock(side_effect=[None, 0, "ready"]), 0) == "ready"


def test_poll_until_returns_last_false_result_after_timeout():
    start_time = time.monotonic()
    assert poll_until(list, 0.001, timeout=0.02) == []
    assert time.monotonic() - start_time >= 0.02


def test_poll_until_checks_once_with_zero_timeout():
    assert poll_until(lambda: "ready", 60, timeout=0) == "ready"


def test_periodic_thread_repeats_and_stop_waits_for_current_call():
    started_calls = threading.Semaphore(0)
    events = []

    def record_call():
        events.append("start")
        started_calls.release()
        time.sleep(0.02)
        events.append("end")

    thread = PeriodicThread("periodic-test", 0.001, record_call)
    try:
        assert all(started_calls.acquire(timeout=60) for _ in range(2))
    finally:
        thread.stop()
    assert events[-1] == "end"
    assert "periodic-test" not in [running.name for running in threading.enumerate()]


def test_stop_interrupts_interval():
    function = Mock()
    PeriodicThread("periodic-test", 60, function).stop()
    function.assert_not_called()
