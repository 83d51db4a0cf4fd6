"""Guards the requests that carry a body: the token first, then the size, and only then the contents."""

import json

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from laggard.service.context import Service
from laggard.service.http.access import may_change, may_read

# A plan for 16,384 connections takes about a tenth of this.
MAX_BODY_BYTES = 64 << 20


class BodyGuard:
    """FastAPI reads a whole body before it runs a route's dependencies, so this has to be middleware."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            may_read(request, self._service)
            may_change(request, self._service)
            body = await _read(request)
            await run_in_threadpool(_check, body)
        except HTTPException as refusal:
            response = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await response(scope, receive, send)
        except ClientDisconnect:
            return None
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


async def _read(request: Request) -> bytes:
    too_large = HTTPException(413, f"the request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _check(body: bytes) -> None:
    """Python reads NaN and lone surrogates from JSON, and then can neither store nor quote them."""
    try:
        json.dumps(json.loads(body or b"null"), ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError as error:
        raise HTTPException(422, f"the request's body holds broken text: {error.args[-1]}") from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"the request's body is not valid JSON: {error}") from None
