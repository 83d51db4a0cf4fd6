"""Finds the rank whose death took the others with it."""

import re
from dataclasses import dataclass, field

import polars as pl

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.failures.hang_finding import Signs
from laggard.detectors.hardware.gauges import APPLICATION_XIDS
from laggard.schema.findings import Evidence, Finding, timestamp
from laggard.schema.tables import TABLES
from laggard.schema.wording import counted, listed

_TIMEOUT = r"(?i)timed?[ -]?out|watchdog"
_CUT_OFF = r"(?i)connection (reset|closed|refused)|broken pipe|remote process|ncclRemoteError"
# What a rank says when it dies because a peer did, or because the launcher ended it.
_SECONDARY = (
    rf"{_TIMEOUT}|{_CUT_OFF}|was aborted"
    r"|SIGTERM|SIGINT|KeyboardInterrupt|signal (15|2)\b|exit ?code\W+-15\b|cancelled|preempt|ChildFailedError"
)
_BARE_SIGNAL = r"(?i)SIGKILL|SIGABRT|signal (9|6)\b|exit ?code\W+-(9|6)\b"
_HARDWARE = re.compile(
    r"(?i)\bECC\b|uncorrectable|fallen off the bus|GPU is lost|NVLink error|\bXid\D{0,30}(\d+)"
)
_MESSAGE_CHARS = 300


@dataclass
class Crashes:
    events: pl.DataFrame = field(default_factory=TABLES["events"].frame)

    def __post_init__(self) -> None:
        # Rows that were saved by an earlier release lack the columns added since.
        self.events = TABLES["events"].frame(self.events)

    def add(self, events: pl.DataFrame) -> None:
        self.events = pl.concat([self.events, events], rechunk=True).unique(TABLES["events"].key)

    def ranks_that(self, event: str) -> set[int]:
        return set(self.events.filter(event=event)["rank"].drop_nulls())

    @property
    def crashed(self) -> pl.DataFrame:
        return self.events.filter(event="crashed").with_columns(pl.col("message").fill_null(""))

    def gave_up(self) -> set[int]:
        return set(self.crashed.filter(pl.col("message").str.contains(_TIMEOUT))["rank"].drop_nulls())

    def ended(self, reporting: int) -> bool:
        last = self.events.filter(pl.col("event") != "started")
        started = max(len(self.ranks_that("started")), reporting, 1)
        return bool(last["rank"].null_count()) or last["rank"].n_unique() >= started

    def first_to_die(self, hung: set[int], last_steps: pl.DataFrame, host_of: list[int]) -> pl.DataFrame:
        """Hosts' clocks cannot order deaths, so the messages do, and then each rank's own progress.

        `hung` ranks stood still for long first, so a signal only ended what was already wrong.
        """
        message = pl.col("message")
        killed = message.str.contains(_BARE_SIGNAL)
        own = self.crashed.filter(
            ~message.str.contains(_SECONDARY), ~(killed & pl.col("rank").is_in(sorted(hung)))
        )
        # A launcher reports the end of the whole job, whatever the reason was.
        own = own.filter(pl.col("rank").is_not_null() | ((message != "") & (not hung)))
        for better in (pl.col("rank").is_not_null(), message != "", ~killed):
            own = own.filter(better) if own.select(better.any()).item() else own
        if own.height < 2 or own["rank"].null_count():
            return own
        own = own.join(last_steps, on="rank", how="left")
        own = own.with_columns(
            into_step_ns=pl.col("time_ns") - pl.col("end_ns"), host=pl.Series(host_of).gather(own["rank"])
        )
        if not own["into_step_ns"].null_count():
            return own.sort("step", "into_step_ns", "rank").head(1)
        return own.sort("time_ns", "rank").unique("host", keep="first").sort("rank")

    def vanished(self, reporting: set[int]) -> list[int]:
        """Ranks that said nothing while most others lost their connection: the kernel kills that way."""
        cut_off = set(self.crashed.filter(pl.col("message").str.contains(_CUT_OFF))["rank"].drop_nulls())
        mute = (
            (reporting | self.ranks_that("started"))
            - self.ranks_that("crashed")
            - self.ranks_that("finished")
        )
        return sorted(mute) if len(cut_off) >= 2 * len(mute) and not self.gave_up() else []

    def report_vanished(self, context: Context, ranks: list[int], step: int | None) -> None:
        finding = Finding(
            kind="rank_crash",
            ranks=ranks,
            suspects=context.layout.nodes_of(ranks),
            inferred=True,
            first_step=step,
            detected_step=step,
            summary=f"{wording.rank_list(ranks).capitalize()} vanished without a word,"
            " and the others lost their connections.",
            evidence=Evidence(
                advice="Look in that node's kernel log for the out-of-memory killer or a reboot."
            ),
        )
        context.findings.post("crash", finding, self.crashed["time_ns"].sort()[0], self.crashed.height)

    def report(self, context: Context, first: pl.DataFrame, signs: Signs, step: int | None) -> None:
        layout, ranks = context.layout, sorted(set(first["rank"].drop_nulls()))
        message = " ".join(first["message"][0].split())[:_MESSAGE_CHARS].rstrip(".") or "it left no message"
        fault = signs.fault_of(layout, ranks)
        named = _HARDWARE.search(message)
        on_one_node = len(layout.by_place(ranks)) == 1
        hardware = on_one_node and bool(fault or (named and int(named[1] or 0) not in APPLICATION_XIDS))
        who = wording.rank_list(ranks).capitalize() if ranks else "The job"
        where = f" on {listed(layout.nodes_of(ranks), 4)}" if layout.nodes_of(ranks) else ""
        others = len(self.ranks_that("crashed").difference(ranks))
        finding = Finding(
            kind="rank_crash",
            cause=(fault[0] if fault else "gpu")
            if hardware
            else "software"
            if first["message"][0]
            else "unknown",
            nodes=layout.nodes_of(ranks) if hardware else [],
            ranks=ranks,
            devices=layout.gpu_names(ranks) if hardware else [],
            first_step=step,
            detected_step=step,
            started_at=timestamp(first["time_ns"][0]),
            detected_at=timestamp(first["time_ns"][0]),
            action="restart_now" if hardware else "none",
            summary=f"{who}{where} died{' first' if others else ''}: {message}"
            f"{f'; {fault[2]}' if fault else ''}.",
            evidence=Evidence(
                facts=[f"{counted(others, 'other rank')} then died too."] if others else [],
                advice="Run dcgmi diag on the node."
                if hardware
                else "Nothing points to the hardware: fix the error.",
            ),
        )
        context.findings.post("crash", finding, first["time_ns"][0], self.crashed.height)
