"""Bearer-token authentication and the request size limit."""

import os
import secrets
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cutstan.service.limits import MEGABYTE


def load_or_create_token(path: Path) -> str:
    """Returns the token in `path`, replacing a missing, empty or non-private file. It survives restarts."""
    if path.exists() and not path.stat().st_mode & 0o077 and (token := path.read_text(encoding="utf-8").strip()):
        return token
    path.unlink(missing_ok=True)
    token = secrets.token_hex(24)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.write(f"{token}\n")
    return token


class AuthMiddleware:
    """Rejects an unauthenticated request before reading its body or routing it, and limits the body size."""

    def __init__(self, app: ASGIApp, token: str, max_body_megabytes: int) -> None:
        self._app, self._token, self._max_bytes = app, token.encode(), max_body_megabytes * MEGABYTE
        self._too_large_message = (
            f"The request is larger than {max_body_megabytes:,} MB, this server's limit (--max-body)."
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, received_bytes = Headers(scope=scope), 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > self._max_bytes:
                raise HTTPException(413, self._too_large_message)
            return message

        scheme, _, token = headers.get("authorization", "").partition(" ")
        responder = self._app
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.strip().encode("latin-1"), self._token):
            detail = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
            responder = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        elif int(headers.get("content-length", 0)) > self._max_bytes:
            responder = JSONResponse({"detail": self._too_large_message}, 413)
        await responder(scope, receive_with_limit, send)
