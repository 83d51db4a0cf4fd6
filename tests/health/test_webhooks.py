import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from laggard.service.node_health.notifier import Notifier


@pytest.fixture
def receiver():
    """Answers with its `statuses` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_message_keeps_its_id_over_retries_and_restarts_and_is_resolved(bench, receiver, caplog):
    b = bench(webhooks=[receiver.url], sweep={"command": []})
    notifier = Notifier(b.store, b.policy, lambda: b.now_s)
    receiver.statuses = [503, 503]
    b.say("quarantine", "<!channel>")
    b.say("release", "<!channel>")
    for after_s, count in ((0, 1), (0.5, 1), (1, 2)):
        b.now_s += after_s
        notifier.tick()
        assert len(receiver.messages) == count
    for _ in range(2):
        Notifier(b.store, b.policy).tick()
    first, *_, last = receiver.messages
    assert receiver.messages[:3] == [first] * 3 and first["status"] == "firing"
    assert [one["status"] for one in receiver.messages].count("resolved") == 1
    assert (last["status"], last["alert"]) == ("resolved", first["alert"]) and last["id"] != first["id"]
    assert first["node"] == "<!channel>" and "<" not in first["text"]
    assert "503" in caplog.text and "secret-path" not in caplog.text


def test_a_refused_message_does_not_hold_up_the_rest_and_a_new_webhook_gets_no_backlog(bench, receiver):
    b = bench(webhooks=[receiver.url], sweep={"command": []})
    b.say("quarantine", "n1")
    notifier = Notifier(b.store, b.policy)
    receiver.statuses = [400]
    b.say("quarantine", "n2")
    b.say("quarantine", "n3")
    notifier.tick()
    notifier.tick()
    assert [one["node"] for one in receiver.messages] == ["n2", "n3"]
