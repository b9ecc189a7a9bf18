"""Locks the job directory, binds the port, and runs uvicorn until a termination signal."""

import ipaddress
import logging
import re
import signal
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from cutstan._util.files import lock_directory
from cutstan.errors import CutstanError, Location
from cutstan.service.app import create_app
from cutstan.service.limits import Limits
from cutstan.service.middleware import load_or_create_token


def serve(directory: Path, host: str, port: int, token: str | None, limits: Limits) -> None:
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise CutstanError("The token must be printable ASCII without spaces.", hint="Omit it to generate one.")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            lock_directory(directory, "Another server is using this directory."),
            _create_listener(host, port) as listener,
        ):
            effective_token = token or load_or_create_token(directory / "token")
            app = create_app(directory, effective_token, limits)
            address, port = listener.getsockname()[:2]
            print(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}", flush=True)
            if token is None:  # print the token only to a terminal, as a log may be shared
                print(
                    f"The token is in {directory / 'token'}" + (f": {effective_token}" if sys.stdout.isatty() else ""),
                    flush=True,
                )
            if not ipaddress.ip_address(address).is_loopback:
                print("Warning: the token and the data are sent over the network unencrypted.", file=sys.stderr)
            _run_server(app, listener)
    except OSError as error:
        if error.filename is None:  # an error on stdout, not on the directory
            raise
        raise CutstanError(f"Cannot use the directory: {error.strerror}.", Location(str(directory))) from None


def _run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serves until a termination signal arrives, then stops the workers and raises that signal again."""
    config = uvicorn.Config(app, loop="asyncio", ws="none", log_level="warning", timeout_graceful_shutdown=0)
    server, received_signals = uvicorn.Server(config), list[int]()
    # Requests in flight are cancelled at shutdown, which uvicorn would log with a traceback each.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)

    def request_exit(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        server.should_exit = True

    previous_handler = signal.getsignal(signal.SIGHUP)  # uvicorn does the same for SIGINT and SIGTERM
    if previous_handler != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, request_exit)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    for signal_number in received_signals:
        signal.raise_signal(signal_number)


def _create_listener(host: str, port: int) -> socket.socket:
    if not host.strip():  # an empty host would bind every interface
        raise CutstanError("--host is empty.", hint="Omit it to serve on 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise CutstanError(f"Cannot listen on {host}, port {port}: {error}.", hint="Try another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
