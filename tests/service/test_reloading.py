import logging
import signal
import threading

import pytest

from laggard.schema.config import Config
from laggard.schema.node_health import Order
from laggard.service.context import Service
from laggard.service.reloading import reload_task
from laggard.store import Store
from tests.service.live import in_threads, until


@pytest.fixture
def reload(tmp_path, caplog, monkeypatch):
    """Gives a service that has reloaded this text."""
    monkeypatch.setattr(logging.getLogger("laggard"), "propagate", True)
    caplog.set_level(logging.INFO, "laggard")
    path, asked = tmp_path / "laggard.toml", threading.Event()

    def run(text):
        path.write_text(text)
        asked.set()
        until(lambda: "reloaded" in caplog.text)
        return service

    with Store.open(tmp_path / "db.duckdb") as store:
        service = Service(store)
        assert service.health.scheduler is None
        with in_threads([reload_task(asked, path, (), service.config, service.use_config)]):
            yield run


def test_a_new_policy_acts_at_once_and_thresholds_wait_for_a_restart(reload, caplog):
    service = reload("policy.mode = 'act'\npolicy.caps.nodes_out = 2\ndetection.silence_s = 99")
    assert service.config == Config(policy={"mode": "act", "caps": {"nodes_out": 2}})
    entries = service.health.apply_order(Order("quarantine", "ada", "fan", "n1", force=True))
    assert any("no scheduler is set" in entry.reason for entry in entries)


def test_a_policy_for_another_scheduler_waits_as_a_whole(reload, caplog):
    service = reload("policy.mode = 'act'\npolicy.scheduler = 'slurm'\nservice.job_silence_s = 5")
    assert service.config == Config(service={"job_silence_s": 5})
    until(lambda: "need a restart: policy.mode, policy.scheduler" in caplog.text)


def test_a_worker_outlives_sighup(site):
    worker = site.start("worker")
    worker.says("partitions")
    site.configure(more="detection.silence_s = 99\npolicy.mode = 'act'")
    worker.popen.send_signal(signal.SIGHUP)
    worker.says("need a restart: detection.silence_s\n")
    worker.stop()
