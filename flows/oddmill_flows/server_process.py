"""The embedded Prefect server's process. It serves an inherited socket until its stdin closes."""

import gc
import os
import socket
import sys
import threading
import time

_SHUTDOWN_TIMEOUT_SECONDS = 10


def main() -> None:
    """Serve Prefect's API on the socket whose file descriptor is the first argument."""
    stop_event = threading.Event()
    threading.Thread(target=_watch_parent, args=(stop_event,), daemon=True).start()
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=os.environ["PREFECT_SERVER_UI_ENABLED"] != "True", final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
    gc.freeze()
    gc.enable()

    def wait_for_stop() -> None:
        stop_event.wait()
        server.should_exit = True

    threading.Thread(target=wait_for_stop, daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])
    os._exit(0)


def _watch_parent(stop_event: threading.Event) -> None:
    """The parent writes a line to request a graceful stop. EOF without one exits at once."""
    if os.read(0, 1):
        stop_event.set()
        time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
