"""What the ranks said as they ended: who died first, who vanished, and why the job is over."""

from dataclasses import dataclass, field

import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.schema.exit_reasons import ORDERED_STOPS, Reason, classify, end_reason
from laggard.schema.findings import EndReason
from laggard.schema.tables import TABLES

_REASON = pl.col("reason")
_ENDS = ("finished", "crashed")
_INTERRUPTIONS: tuple[Reason, ...] = (*ORDERED_STOPS, "terminated")
# Each kind of error explains those after it. The other reasons are echoes.
_CAUSES_FIRST: tuple[tuple[Reason, ...], ...] = (
    ("gpu_hardware",),
    ("out_of_memory", "mismatch", "software", "cuda"),
    ("killed",),
    ("network",),
)
# A launcher ends a dead rank's siblings at once, so the dead rank has no heartbeat much later than that.
_SIBLINGS_NS = 5 * 10**8


@dataclass
class Crashes:
    events: pl.DataFrame = field(default_factory=TABLES["events"].frame)
    """With `reason` filled in for every crash."""

    _ends: pl.DataFrame | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # Rows that were saved by an earlier release lack the columns added since.
        self.events = _with_reasons(TABLES["events"].frame(self.events))

    def add(self, events: pl.DataFrame) -> None:
        both = pl.concat([self.events, _with_reasons(events)], rechunk=True)
        self.events, self._ends = both.unique(TABLES["events"].key), None

    def ranks_that(self, event: str) -> set[int]:
        return set(self.events.filter(event=event)["rank"].drop_nulls())

    def with_reason(self, *reasons: Reason) -> pl.DataFrame:
        ends = self.ends
        return ends.filter(_REASON.is_in(reasons)).sort("time_ns", "rank") if ends.height else ends

    def ranks_with(self, *reasons: Reason) -> set[int]:
        return set(self.with_reason(*reasons)["rank"].drop_nulls())

    @property
    def ends(self) -> pl.DataFrame:
        if self._ends is None:
            self._ends = self.events.filter(pl.col("event").is_in(_ENDS))
        return self._ends

    @property
    def waiting(self) -> pl.DataFrame:
        return self.events.filter(event="waiting")

    @property
    def ended_ranks(self) -> set[int]:
        return set(self.ends["rank"].drop_nulls())

    @property
    def interrupted(self) -> pl.DataFrame:
        """The events which say that the job, or a rank, was told to stop."""
        return self.with_reason(*_INTERRUPTIONS)

    @property
    def has_errors(self) -> bool:
        """A job that is told to stop also loses connections and has ranks killed, which is no failure."""
        reasons = set(self.ends["reason"].drop_nulls())
        return "collective_timeout" in reasons if reasons.intersection(_INTERRUPTIONS) else bool(reasons)

    def ended(self, reporting: int, vanished: int = 0) -> bool:
        ends = self.ends
        if ends.is_empty():
            return False
        started = max(len(self.ranks_that("started")), reporting, 1)
        # A rank that is blocked in a collective may not record a signal.
        mostly_stopped = 2 * len(self.ranks_with(*_INTERRUPTIONS)) > started
        everyone = ends["rank"].n_unique() + vanished >= started
        return bool(ends["rank"].null_count()) or everyone or mostly_stopped

    def end_reason(self) -> EndReason:
        """Of a job that has ended with no rank known to have crashed first."""
        if self.has_errors:
            return "error"
        stated = set(self.interrupted["reason"])
        return next((end_reason(reason) for reason in _INTERRUPTIONS if reason in stated), "finished")

    def first_to_die(self, hung: set[int], last_steps: pl.DataFrame, layout: Layout) -> pl.DataFrame:
        """Hosts' clocks cannot order deaths, so the errors do, and then each rank's own progress.

        `hung` ranks stood still for long first, so a signal only ended what was already wrong.
        """
        rank, killed = pl.col("rank"), _REASON == "killed"
        own = self.ends.filter(~(killed & rank.is_in(sorted(hung))).fill_null(False))
        # A launcher reports the end of the whole job, whatever the reason was.
        is_stated = pl.col("message").is_not_null() | ~killed
        own = own.filter(rank.is_not_null() | (is_stated & ((_REASON == "gpu_hardware") | (not hung))))
        if (orders := self.with_reason(*ORDERED_STOPS)).height:
            own = own.filter(~killed, pl.col("time_ns") <= orders["time_ns"][0])
        for reasons in _CAUSES_FIRST:
            if (causes := own.filter(_REASON.is_in(reasons))).height:
                ranked = causes.drop_nulls("rank")
                return _earliest(ranked, last_steps, layout) if ranked.height else causes.sort("time_ns")
        return own.clear()

    def vanished(self, last_seen: pl.DataFrame, layout: Layout, others_wait: bool) -> list[int]:
        """Ranks that died with no last word, as the kernel's SIGKILL ends them."""
        mute = (set(last_seen["rank"].drop_nulls()) | self.ranks_that("started")) - self.ended_ranks
        if not mute or self.with_reason(*ORDERED_STOPS).height:
            return []
        beside_terminated = self._dead_beside_terminated(mute, last_seen, layout)
        if others_wait or (beside_terminated and len(mute) == 1):
            return beside_terminated
        cut_off = self.ranks_with("peer_lost")
        explained = len(cut_off) >= min(2 * len(mute), len(self.ended_ranks)) >= len(mute)
        return sorted(mute) if explained and not self.ranks_with("collective_timeout") else []

    def _dead_beside_terminated(self, mute: set[int], last_seen: pl.DataFrame, layout: Layout) -> list[int]:
        """Mute ranks that were last heard before their launcher sent SIGTERM to their siblings."""
        terminated = self.with_reason("terminated").drop_nulls("rank")
        signalled_ns: dict[int, int] = {}
        for rank, time_ns in terminated.select("rank", "time_ns").iter_rows():
            signalled_ns.setdefault(layout.host[rank], time_ns)
        heard_ns = dict(last_seen.select("rank", "heard_ns").iter_rows())
        return [
            rank
            for rank in sorted(mute)
            if layout.host[rank] in signalled_ns
            and heard_ns.get(rank, 0) <= signalled_ns[layout.host[rank]] + _SIBLINGS_NS
        ]


def _with_reasons(events: pl.DataFrame) -> pl.DataFrame:
    message, crashed = pl.col("message"), pl.col("event") == "crashed"
    events = events.with_columns(message.replace("", None))
    unread = events.filter(_REASON.is_null(), pl.col("event").is_in(_ENDS))["message"].drop_nulls().unique()
    reasons = {text: classify(text) for text in unread}
    read = message.replace_strict(reasons, default=None, return_dtype=pl.String)
    # The message of a `finished` event is a remark, unless it is the scheduler's.
    from_scheduler = pl.when(read.is_in([*ORDERED_STOPS, "node_failure"])).then(read)
    reason = pl.when(crashed).then(read.fill_null("killed")).otherwise(from_scheduler)
    return events.with_columns(reason=pl.coalesce("reason", reason))


def _earliest(deaths: pl.DataFrame, last_steps: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """The one that got least far. Without steps, the first on each host."""
    deaths = deaths.join(last_steps, on="rank", how="left").with_columns(
        into_step_ns=pl.col("time_ns") - pl.col("end_ns")
    )
    if not deaths["into_step_ns"].null_count():
        return deaths.sort("step", "into_step_ns", "rank").head(1)
    deaths = deaths.with_columns(host=pl.Series(layout.host).gather(deaths["rank"]))
    return deaths.sort("time_ns", "rank").unique("host", keep="first").sort("rank")
