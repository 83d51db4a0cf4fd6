import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

SECRET = "hunter2secret"


class StandIn(ThreadingHTTPServer):
    """A service on loopback. It answers with `status`, once `awake` is set, and keeps what it accepts."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.messages, self.paths, self.status, self.awake = [], [], 200, threading.Event()
        self.awake.set()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"json://user:{SECRET}@{self.address}/{SECRET}"

    @property
    def titles(self):
        return [message["title"] for message in self.messages]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.paths.append(self.path)
        server.awake.wait()
        status = server.status(message) if callable(server.status) else server.status
        if status == 200:
            server.messages.append(message)
        # Slack's webhooks answer "ok", and Opsgenie names the request.
        answer = b'{"requestId": "r1"}' if "opsgenie" in self.path else b"ok"
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer if status == 200 else self.path.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A plugin that misses its stand-in must not reach the real service."""
    real = requests.Session.send

    def send(session, request, **options):
        assert request.url.startswith("http://127.0.0.1:")
        return real(session, request, **options)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(requests.Session, "send", send)


@pytest.fixture
def stand_in():
    def start():
        server = stack.enter_context(StandIn())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(server.awake.set)
        return server

    with ExitStack() as stack:
        yield start
