"""Apprise's own plugins, pointed at stand-ins."""

import email
import io
import json
import logging
import socketserver
import threading

import pytest
from apprise.plugins import opsgenie, pagerduty, slack

from laggard.schema.alerts import Letter
from laggard.schema.config import Config, load_config
from laggard.service.alerts.sending import destinations, send
from tests.service.alerts.conftest import SECRET

MARKUP = "<!channel> @everyone <b>x</b> [click](http://x.example) in <module>"
LINK = "https://laggard.example/#incident?id=9f"


def deliver(url, *letters, folder=None):
    (destination,) = destinations(Config(alerts=[{"url": url}]).alerts)
    for letter in letters:
        send(destination, letter, folder)


def incident(key="9f"):
    return Letter(key, "failure", "Job llm hung", "why " * 500, LINK), Letter(key, "success", "Ended", "over")


def test_the_end_resolves_what_the_start_opened_in_pagerduty(stand_in, monkeypatch):
    service = stand_in()
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", f"http://{service.address}/")
    deliver("pagerduty://routing@key", *incident(), incident("other")[0])
    events = [(one["event_action"], one["dedup_key"]) for one in service.messages]
    assert events == [("trigger", "9f"), ("resolve", "9f"), ("trigger", "other")]
    summary = service.messages[0]["payload"]["summary"]
    assert len(summary) <= 1024 and summary.startswith("Job llm hung") and summary.endswith(LINK)


def test_the_end_closes_the_alert_in_opsgenie(stand_in, monkeypatch, tmp_path):
    service = stand_in()
    monkeypatch.setitem(opsgenie.OPSGENIE_API_LOOKUP, "us", f"http://{service.address}/opsgenie")
    deliver(f"opsgenie://{SECRET}", *incident(), folder=tmp_path)
    assert [path.partition("?")[0] for path in service.paths] == ["/opsgenie", "/opsgenie/r1/close"]
    assert not any(SECRET in str(path) for path in tmp_path.rglob("*"))


def test_users_text_is_no_markup_in_slack(stand_in, monkeypatch):
    service = stand_in()
    monkeypatch.setattr(slack.NotifySlack, "webhook_url", f"http://{service.address}")
    deliver("slack://T1/B1/C1", Letter("9f", "warning", MARKUP, MARKUP, LINK))
    ((shown,),) = (message["attachments"] for message in service.messages)
    for markup in ("<", "@everyone", "]("):
        assert markup not in shown["title"] + shown["text"]
    assert "in &lt;module&gt;" in shown["text"] and shown["text"].endswith(LINK)


@pytest.mark.parametrize("query", ["", "&format=html"])
def test_users_text_is_no_header_and_no_html_in_mail(query):
    mails = []

    class Smtp(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                if line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    mails.append(email.message_from_bytes(b"".join(iter(self.rfile.readline, b".\r\n"))))
                self.wfile.write(b"250 ok\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Smtp) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"mailto://127.0.0.1:{server.server_address[1]}?from=a@b.example&to=c@b.example&mode=insecure"
        deliver(url + query, Letter("9f", "warning", "Job x\r\nBcc: d@b.example", MARKUP))
    (mail,) = mails
    assert mail["Bcc"] is None and mail["Subject"].startswith("Job x")
    *_, shown = mail.walk()
    assert shown.get_content_type() == ("text/html" if query else "text/plain")
    assert (b"<b>x</b>" in shown.get_payload(decode=True)) == (not query)


def test_the_test_command_reports_each_destination_and_no_secret(
    cli, stand_in, tmp_path, caplog, monkeypatch
):
    good, refusing, mute = stand_in(), stand_in(), stand_in()
    refusing.status, mute.status = 403, None
    config = tmp_path / "laggard.toml"
    config.write_text("".join(f'[[alerts]]\nurl = "{one.url}"\n' for one in (good, good, refusing, mute)))
    caplog.set_level(1)
    # caplog also listens to loggers that do not propagate, which no log of a user's does.
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(logged := io.StringIO())])
    ran = cli("alerts", "test", "--config", config, "--json")
    assert ran.status == 1 and good.titles == ["Test from Laggard"]
    assert [(one["name"], one["error"]) for one in ran.json["destinations"]] == [
        ("alerts.0 (JSON)", None),
        ("alerts.2 (JSON)", "HTTP 403"),
        ("alerts.3 (JSON)", "no connection, or no answer"),
    ]
    loaded = load_config(config)
    shown = [
        ran.out,
        ran.err,
        logged.getvalue(),
        repr(loaded),
        loaded.model_dump_json(),
        repr(destinations(loaded.alerts)),
    ]
    assert SECRET not in json.dumps(shown)
    config.write_text(f'[[alerts]]\nurl = "{good.url}"')
    ran = cli("alerts", "test", "--config", config)
    assert "sent" in ran.out and ran.status == 0


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (f'[[alerts]]\nurl = "slak://{SECRET}"', "alerts.0.url: Apprise cannot use this URL"),
        (f'[[alerts]]\nurl = "slack://{SECRET}"', "alerts.0.url: Apprise cannot use this URL"),
        (f'[[alerts]]\nurl = "https://{SECRET}.example/hook"', "use json:// or jsons://"),
        (f'[[alerts]]\nurll = "{SECRET}"', "did you mean 'url'"),
        (f'alerts = ["{SECRET}"]', "alerts.0: "),
        (f'[[alerts]]\nurl = "{SECRET}"\nkinds = ["hang"]', "alerts.0.kinds.0: Input should be 'rank_slow'"),
        (f'service.public_url = "https://me:{SECRET}@laggard.example"', "service.public_url: "),
        ("", "no [[alerts]]"),
    ],
)
def test_a_bad_entry_is_refused_by_its_place(cli, tmp_path, text, error):
    (config := tmp_path / "laggard.toml").write_text(text)
    ran = cli("alerts", "test", "--config", config)
    assert ran.status == 2 and f"{config}: " in ran.err and error in ran.err and SECRET not in ran.err
