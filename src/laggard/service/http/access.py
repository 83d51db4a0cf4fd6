"""Authentication for the routes that read and for those that write."""

import base64
import ipaddress
import os
import secrets
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from laggard.schema.errors import LaggardError
from laggard.schema.text import read_text
from laggard.service.client import TOKEN_VARIABLE
from laggard.service.context import Service


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]


def may_read(request: Request, service: ServiceDep) -> None:
    if service.token is None or service.open_reads:
        # This prevents DNS rebinding, where a web page points its own name at 127.0.0.1 to read our answers.
        if not is_loopback(request.url.hostname or ""):
            raise HTTPException(403, "a server without a token answers only as localhost or 127.0.0.1")
    elif not _presents(request, service.token, ("bearer", "basic")):
        raise HTTPException(
            401,
            f"this server needs its token: set {TOKEN_VARIABLE}, or in a browser give it as the password",
            # A browser would answer a refused order with its own login box, which cannot help.
            {"WWW-Authenticate": 'Basic realm="Laggard"' if request.method in ("GET", "HEAD") else "Bearer"},
        )


def may_change(request: Request, service: ServiceDep) -> None:
    """Needs the token even on loopback, which every user of the machine can reach."""
    if service.token is None:
        raise HTTPException(403, f"changes need a token: start the server with {TOKEN_VARIABLE} set")
    # A browser would add a remembered password to another site's requests too (CSRF).
    if not _presents(request, service.token, ("bearer",)):
        kept = f" to what {service.token_file} holds" if service.token_file else ""
        raise HTTPException(401, f"changes need the server's token: set {TOKEN_VARIABLE}{kept}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def token_for(host: str, token_file: Path | None) -> tuple[str | None, Path | None]:
    """The token from the environment, or else from the file, which is made if missing; and its file."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return token, None
    if token_file:
        if not token_file.exists():
            token_file.touch(mode=0o640)
        if not token_file.stat().st_size:
            token_file.write_text(f"{secrets.token_urlsafe(32)}\n")
        token = read_text(token_file).strip()
    if not token and not is_loopback(host):
        raise LaggardError(
            f"--host {host} can be reached from other machines, so it needs a token: "
            f"set {TOKEN_VARIABLE}, or give --token-file"
        )
    return token or None, token_file and token_file.absolute()


def _presents(request: Request, token: str, schemes: tuple[str, ...]) -> bool:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    given = value.strip().encode()
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    return scheme.lower() in schemes and secrets.compare_digest(given, token.encode())
