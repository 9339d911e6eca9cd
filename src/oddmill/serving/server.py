"""Runs an ASGI application on granian, in the current process."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable

import uvloop
from granian.constants import Interfaces
from granian.log import LogLevels
from granian.server.embed.asyncio import Server

from oddmill.project.context import Project
from oddmill.serving.access import AccessPolicy, ListenAddress, validate_listen_address
from oddmill.serving.app import TOKEN_VARIABLE, ScoringApp
from oddmill.serving.service import ScoringService

type ASGIApp = Callable[..., Awaitable[None]]


def run_scoring_server(project: Project, host: str, port: int) -> None:
    """Serve `project` until SIGINT or SIGTERM, then flush the prediction log and return."""
    address = validate_listen_address(host, port, TOKEN_VARIABLE)
    service = ScoringService(project)
    try:
        app = ScoringApp(service, AccessPolicy(address))
        run_asgi_app(app, address, f"Listening on {address.url}; the API reference is at /docs.")
    finally:
        service.stop()


def run_asgi_app(app: ASGIApp, address: ListenAddress, startup_message: str) -> None:
    """Log `startup_message`, and serve `app` on `address` until SIGINT or SIGTERM."""
    gc.freeze()
    gc.enable()
    uvloop.run(_serve_app(app, address, startup_message))


async def _serve_app(app: ASGIApp, address: ListenAddress, startup_message: str) -> None:
    server = Server(
        app,
        address=address.ip_address,
        port=address.port,
        interface=Interfaces.ASGINL,
        websockets=False,
        log_level=LogLevels.error,
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, server.stop)
    logging.getLogger("oddmill").info(startup_message)
    await server.serve()
