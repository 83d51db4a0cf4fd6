"""Reads a node's hardware counters. Each sampler gives rows of `gpus` or `nics`, without a job."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Protocol
from urllib.request import ProxyHandler, build_opener

import polars as pl

from laggard.files import limits
from laggard.ingest.readers.dcgm import parse_scrape
from laggard.ingest.readers.nvidia_smi import parse_query
from laggard.schema.errors import LaggardError

_TIMEOUT_S = 10
_SMI_FIELDS = (
    "index,temperature.gpu,clocks.current.sm,power.draw,utilization.gpu,ecc.errors.uncorrected.volatile.total"
)
# Drivers before 535 know only the second name.
_SMI_REASONS = ("clocks_event_reasons.active", "clocks_throttle_reasons.active")
# Discards are left out: congestion causes them, and is no fault of the NIC.
_LINK_ERRORS = ("symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors")
_BYTES_PER_COUNT = 4
# In `hw_counters`: RoCE's retries that ran out of time, and EFA's. Plain retransmissions, pause frames and
# congestion notices are left out, like discards.
_TRANSPORT_ERRORS = (
    "local_ack_timeout_err",
    "req_transport_retries_exceeded",
    "rx_icrc_encapsulated",
    "retrans_timeout_events",
)


class Sampler(Protocol):
    table: str

    def sample(self) -> pl.DataFrame:
        """Raises LaggardError if the source does not answer. The agent fills in `node`."""


class Dcgm:
    table = "gpus"

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise LaggardError(f"--dcgm {url}: give a URL, such as http://127.0.0.1:9400/metrics")
        self._url = url
        self._xids: dict[int, int] = {}

    def sample(self) -> pl.DataFrame:
        try:
            with build_opener(ProxyHandler({})).open(self._url, timeout=_TIMEOUT_S) as response:
                text = response.read(limits.LINE_BYTES).decode(errors="replace")
        except (OSError, HTTPException, ValueError) as error:
            raise LaggardError(f"dcgm-exporter does not answer: {getattr(error, 'reason', error)}") from None
        rows = parse_scrape(text.splitlines(), time_ns=time.time_ns())
        # A GPU that is split with MIG is listed once for each part.
        rows = rows.group_by("gpu", maintain_order=True).agg(pl.all().first(ignore_nulls=True))
        if rows.is_empty():
            raise LaggardError("the --dcgm URL gives no DCGM field that Laggard reads")
        # The gauge keeps its code long after the error, so only a change that we see is an event.
        before, self._xids = self._xids, dict(rows.select("gpu", pl.col("xid").fill_null(0)).iter_rows())
        events = [xid if before.get(gpu, xid) != xid else None for gpu, xid in self._xids.items()]
        return rows.with_columns(xid=pl.Series(events, dtype=pl.Int64))


class NvidiaSmi:
    table = "gpus"

    def sample(self) -> pl.DataFrame:
        for reasons in _SMI_REASONS:
            command = ["nvidia-smi", f"--query-gpu={_SMI_FIELDS},{reasons}", "--format=csv"]
            try:
                ran = subprocess.run(
                    command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                raise LaggardError(f"nvidia-smi failed: {error}") from None
            # With one GPU lost it fails, and still lists the others.
            if ran.stdout.startswith("index"):
                return parse_query([ran.stdout], "", time.time_ns())[0]
        raise LaggardError(f"nvidia-smi failed: {(ran.stdout + ran.stderr).strip()[:200]}")


class InfiniBand:
    table = "nics"

    def __init__(self, root: Path, by_gpu: Sequence[str]) -> None:
        """`by_gpu` lists the devices in the order of their GPUs. They then take their GPU's index as name."""
        self._root, self._by_gpu = root, by_gpu
        self._used: set[Path] = set()

    def sample(self) -> pl.DataFrame:
        rows = []
        for port in sorted(self._root.glob("*/ports/*")):
            device, is_up = port.parents[1].name, "ACTIVE" in _read(port / "state")
            # A port that was never up has no cable, and is not reported as a dead link.
            if is_up:
                self._used.add(port)
            words = _count(port / "counters/port_xmit_data")
            sent = _count(port / "hw_counters/tx_bytes") if words is None else words * _BYTES_PER_COUNT
            files = [port / "counters" / name for name in _LINK_ERRORS]
            # On InfiniBand the link's own counters say it better: a timeout may be the peer's fault.
            if _read(port / "link_layer") != "InfiniBand":
                files += [port / "hw_counters" / name for name in _TRANSPORT_ERRORS]
            known = [count for count in map(_count, files) if count is not None]
            names = [str(gpu) for gpu, name in enumerate(self._by_gpu) if name == device] or [device]
            rows += [
                {
                    "nic": name if port.name == "1" else f"{name}:{port.name}",
                    "time_ns": time.time_ns(),
                    "tx_bytes": None if sent is None else sent % (1 << 62),
                    "errors": sum(known) if known else None,
                    "link_up": is_up,
                }
                for name in names
                if port in self._used
            ]
        return pl.DataFrame(rows)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _count(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdecimal() else None
