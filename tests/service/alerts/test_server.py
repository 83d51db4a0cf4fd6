"""A real `laggard serve`, from telemetry to the stand-in."""

import signal
import sys
import time
import urllib.request

from laggard.sim import Emulation, load_scenario
from tests.service.alerts.conftest import SECRET
from tests.service.live import until

SMALL = {"steps": 30, "cluster": {"nodes": 2}}
CRASH = SMALL | {"jobs": [{"name": "dies", "timeout_s": 60}], "faults": [{"kind": "crash", "start": 20}]}
STALL = SMALL | {
    "telemetry": {"phases": False},
    "jobs": [{"name": "saves", "checkpoint_every": 20, "checkpoint_s": 300}],
}


def rounds(scenario):
    """Each batch, with the time at which a cluster would send it."""
    emulation = Emulation(load_scenario(scenario), time.time_ns())
    return [(emulation.now_s, batch) for batch in emulation.batches(every_s=30)]


def append(folder, batches):
    for _, batch in batches:
        with (folder / f"{batch.table}.jsonl").open("a") as file:
            file.write(batch.rows.write_ndjson())


def serve(site, folder, *more):
    flags = ["--follow", folder, "--db", site.db, "--port", 0, "--config", site.config_file, *more]
    return site.run([sys.executable, "-m", "laggard", "serve", *flags])


def metrics(server):
    with urllib.request.urlopen(f"{server.url}/metrics") as answer:
        return answer.read().decode()


def test_one_alert_for_a_crash_and_two_for_a_stall_across_a_reload_and_a_kill(offline, stand_in, tmp_path):
    receiver, site, stall = stand_in(), offline, rounds(STALL)
    (folder := tmp_path / "logs").mkdir()
    server = serve(site, folder)
    url = server.url

    site.configure(more=f'policy.mode = "act"\ndetection.stall_steps = 4\n[[alerts]]\nurl = "{receiver.url}"')
    server.popen.send_signal(signal.SIGHUP)
    server.says(r"now in force: alerts, policy.mode\n.*need a restart: detection.stall_steps\n")
    good = site.config_file.read_text()
    site.config_file.write_text(f'[[alerts]]\nurl = "slak://{SECRET}"')
    server.popen.send_signal(signal.SIGHUP)
    server.says(r"the old one stays in force: .*config.toml: alerts.0.url: ")
    site.config_file.write_text(good)

    append(folder, rounds(CRASH))
    stands_from_s = max(
        now_s for now_s, batch in stall if batch.table == "steps" and batch.rows["step"].max() < 19
    )
    early = [one for one in stall if one[0] < stands_from_s + 200]
    append(folder, early)
    until(lambda: server.log.count("(JSON): sent") == 2 and "laggard_alerts_undelivered 0" in metrics(server))
    server.kill()

    append(folder, stall[len(early) :])
    again = serve(site, folder, "--until-idle", 0)
    assert again.wait() == 0, again.log
    heard = sorted((one["title"].split(":")[0], one["type"]) for one in receiver.messages)
    assert heard == [("Ended", "success"), ("Job dies failed", "failure"), ("Job saves stalled", "warning")]
    (crash,) = (one["message"] for one in receiver.messages if one["type"] == "failure")
    assert "out of memory" in crash and " on node" in crash and f"\n{url}/#incident?id=" in crash
    assert "and then the job went on" in receiver.messages[-1]["message"]
    assert SECRET not in server.log + again.log and SECRET.encode() not in site.db.read_bytes()
