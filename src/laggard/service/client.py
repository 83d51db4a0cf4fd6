"""Asks a running server, which `--url` names or which holds the database."""

import io
import json
import os
from dataclasses import asdict
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import polars as pl

from laggard.schema.errors import LaggardError
from laggard.schema.findings import FORMAT, Finding
from laggard.schema.queries import Report, Selection
from laggard.schema.records import from_plain
from laggard.service.address import find_server

TOKEN_VARIABLE = "LAGGARD_TOKEN"
_TIMEOUT_S = 60


class Client:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._token = token
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            parts = urlsplit(self.url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise LaggardError(f"--url {url}: give a server's address, such as http://127.0.0.1:8400")
        # Clusters often set a proxy for the way out, and it cannot reach this machine's loopback.
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = build_opener(ProxyHandler({} if local else None))

    def get(self, path: str, **parameters: object) -> Any:
        return self._json(self._request(path, parameters))

    def post(self, path: str, body: object) -> Any:
        return self._json(self._request(path, {}, json.dumps(body).encode()))

    def document(self, path: str, **parameters: object) -> dict[str, Any]:
        answer = self.get(path, **parameters)
        if not isinstance(answer, dict) or answer.get("format") != FORMAT:
            raise LaggardError(f"{self.url}: does not answer in format {FORMAT}; is it a newer Laggard?")
        return answer

    def report(self, selection: Selection) -> Report:
        return from_plain(Report, self.document("/v1/findings", **asdict(selection)))

    def finding(self, id_prefix: str) -> Finding:
        return from_plain(Finding, self.get(f"/v1/findings/{quote(id_prefix, safe='')}"))

    def frame(self, table: str) -> pl.DataFrame:
        return pl.read_parquet(io.BytesIO(self._request(f"/v1/tables/{table}", {})))

    def _request(self, path: str, parameters: dict[str, object], body: bytes | None = None) -> bytes:
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        request = Request(f"{self.url}{path}?{query}", body, {"Content-Type": "application/json"})
        if token := self._token or os.environ.get(TOKEN_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        try:
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                return bytes(response.read())
        except HTTPError as error:
            raise LaggardError(f"{self.url}: {_refusal(error)}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise LaggardError(f"{self.url}: no answer ({cause}). Is `laggard serve` running?") from None

    def _json(self, body: bytes) -> Any:
        try:
            return json.loads(body)
        except ValueError:
            raise LaggardError(f"{self.url}: the answer is not JSON, so this is no Laggard server") from None


def server_for(db: Path | None, url: str | None) -> Client | None:
    """The server at `url`, or else the one that has `db` open."""
    if url:
        return Client(url)
    found = find_server(db) if db else None
    return Client(*found) if found else None


def _refusal(error: HTTPError) -> str:
    try:
        return str(json.load(error)["detail"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {error.code} {error.reason}"
