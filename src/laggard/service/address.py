"""The files beside a database through which commands reach the server that holds it locked."""

import fcntl
import json
import os
import secrets
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from laggard.schema.errors import LaggardError
from laggard.schema.records import from_plain

_LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    machine: str
    host: str
    """What it listens on."""
    port: int
    token_file: str | None


def http_url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def own_token(db: Path) -> tuple[str, Path]:
    """For a server that was given none. It is kept, so that browsers need not ask again after a restart."""
    path = _beside(db, "token")
    with suppress(OSError, ValueError):
        status = path.lstat()
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if stat.S_ISREG(status.st_mode) and is_private and (token := path.read_text("ascii").strip()):
            return token, path
    token = secrets.token_urlsafe(32)
    _publish(path, f"{token}\n", 0o600).close()
    return token, path


@contextmanager
def advertised(db: Path, listener: socket.socket, token_file: Path | None) -> Iterator[None]:
    host, port = listener.getsockname()[:2]
    address = Address(socket.gethostname(), host, port, str(token_file.absolute()) if token_file else None)
    path = _beside(db, "server")
    with _publish(path, json.dumps(asdict(address)), 0o644):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def find_server(db: Path) -> tuple[str, str | None] | None:
    """The URL of the server that has `db` open, and its token if we may read that."""
    path = _beside(db, "server")
    try:
        with path.open(encoding="utf-8") as file:
            if not _is_held(file):
                return None  # The server was killed, and something else may have its port now.
            address, owner = from_plain(Address, json.load(file)), os.fstat(file.fileno()).st_uid
    except (OSError, ValueError):
        return None
    if address.machine == socket.gethostname():
        host = _LOOPBACK_FOR_ANY.get(address.host, address.host)
    elif address.host.startswith("127.") or address.host == "::1":
        raise LaggardError(f"{db}: its server answers only on {address.machine}, so run this command there")
    else:
        host = address.machine if address.host in _LOOPBACK_FOR_ANY else address.host
    return http_url(host, address.port), _token_of(address, owner)


def _token_of(address: Address, owner: int) -> str | None:
    """Only from a file of the server's own user, who could otherwise have us send them any file of ours."""
    with suppress(OSError, ValueError):
        if address.token_file:
            with Path(address.token_file).open(encoding="utf-8") as file:
                if owner in (os.fstat(file.fileno()).st_uid, os.geteuid()):
                    return file.read().strip()
    return None


def _beside(db: Path, ending: str) -> Path:
    return Path(f"{db.resolve()}.{ending}")


def _publish(path: Path, text: str, mode: int) -> TextIO:
    """A new file, which appears whole and stays locked until it is closed or the process dies."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    file = os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8")
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(text)
    file.flush()
    draft.replace(path)
    return file


def _is_held(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
