import threading

from oddmill.console.background import BackgroundJobRunner
from support import wait_until


def test_stale_result_is_returned_while_a_newer_one_is_computed():
    runner = BackgroundJobRunner()
    release_event = threading.Event()
    assert runner.get_latest_result("key", lambda: "old", inputs=1, timeout=60).value == "old"

    def get_result():
        return runner.get_latest_result("key", lambda: release_event.wait() and "new", inputs=2)

    assert (get_result().value, get_result().is_stale) == ("old", True)
    release_event.set()
    wait_until(lambda: not get_result().is_stale)
    assert get_result().value == "new"
    runner.close()
