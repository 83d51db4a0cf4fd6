"""Verdicts and findings on a terminal: worst first, with who, why, what it costs and what to do."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from laggard.cli.common import DEFAULT_DB, console, plain, print_json, print_table, warn
from laggard.schema.findings import Evidence, Finding, JobSummary, Series, document
from laggard.schema.incidents import VERDICTS, input_problems, number, urgency, why
from laggard.schema.kinds import KINDS
from laggard.schema.restarts import ENDINGS, restart_sentence
from laggard.schema.wording import (
    conclusion,
    cost,
    counted,
    culprits,
    diverging_frames,
    listed,
    next_step,
    period,
    rank_list,
    review,
    steps_done,
    time_use,
)

if TYPE_CHECKING:
    from laggard.schema.queries import Report

_VERDICT_STYLES = {
    "failed": "red",
    "hung": "red",
    "degraded": "yellow",
    "unknown": "cyan",
    "healthy": "green",
}
_ACTION_STYLES = {"restart_now": "red", "at_checkpoint": "yellow", "watch": "cyan", "none": ""}
_ID_SHOWN = 8
_QUOTES_SHOWN = 6
_PAST_SHOWN = 10
_STEPS_SHOWN = 16
_BAR_WIDTH = 30


def explain_hint(db: Path | None, url: str | None = None) -> str:
    if db is None:
        return f"For the evidence, replay with --db {DEFAULT_DB}, then run: laggard explain ID"
    where = ["--url", url] if url else [] if db == DEFAULT_DB else ["--db", str(db)]
    return f"For the evidence: {shlex.join(['laggard', 'explain', 'ID', *where])}"


def print_report(report: "Report", as_json: bool, hint: str = "") -> None:
    if as_json:
        print_json(document(report.jobs, report.findings, report.input))
        for line in input_problems(report.input):
            warn(line)
        return
    by_attempt = defaultdict(list)
    for finding in report.findings:
        by_attempt[finding.job, finding.attempt].append(finding)
    for job in sorted(report.jobs, key=lambda job: VERDICTS.index(job.verdict)):
        _print_job(job, by_attempt.pop((job.job, job.attempt), []))
    for (name, _), findings in by_attempt.items():
        _say(name or "Outside any job", "bold")
        _print_incidents(findings, None)
    if not report.jobs and not report.findings:
        _say("No jobs and no findings.")
    _say(f"Read {counted(report.input.rows, 'row')}.", "dim")
    for line in input_problems(report.input):
        _say(line, "yellow")
    if report.findings and hint:
        _say(hint.replace(" ID", f" {min(report.findings, key=urgency).id[:_ID_SHOWN]}", 1), "dim")


def print_explanation(finding: Finding, of_job: "Report") -> None:
    job = next((job for job in of_job.jobs if job.attempt == finding.attempt), None)
    evidence = finding.evidence
    others = [f for f in of_job.findings if f.incident == finding.incident != "" and f.id != finding.id]
    if job:
        _print_headline(job)
        _say("")
    _print_incident([finding], job)
    _print_fields(
        [
            ("Points at", "\n".join(conclusion(finding))),
            ("Evidence", "\n".join(evidence.facts)),
            ("Compared with", rank_list(evidence.peers, evidence.peer_count) if evidence.peer_count else ""),
            ("Only waiting", _waiting(evidence)),
            ("Same incident", listed([f"{f.id[:_ID_SHOWN]} {culprits([f])}".strip() for f in others])),
            ("Confidence", "" if finding.confidence is None else f"{finding.confidence:.3f}"),
            ("Record", f"{finding.id}, revision {finding.revision}, {finding.kind}, {finding.status}"),
            ("Model", finding.model),
        ]
    )
    if evidence.series and evidence.series.steps:
        _print_series(evidence.series)
    _print_stacks(evidence)
    _print_section(
        "Hardware counters",
        ["device", "counter", "value", "peers' median"],
        [(one.device, one.name, number(one.value), number(one.peers)) for one in evidence.counters],
    )
    _print_section(
        "Who waits for whom",
        ["group", "waiting", "for"],
        [(wait.group, rank_list(wait.waiting), rank_list(wait.waits_for)) for wait in evidence.chain],
    )
    _print_section(
        "Time per byte, over that of like connections",
        ["from", "to", "factor"],
        [(cell.src, cell.dst, f"{cell.factor:.2f}x") for cell in evidence.matrix],
    )


def _print_job(job: JobSummary, findings: list[Finding]) -> None:
    _print_headline(job)
    if line := time_use(job):
        _say(f"  {line}")
    if findings:
        _print_incidents(findings, job)
    elif job.verdict == "unknown" and job.end_reason in ENDINGS:
        _say(f"  {ENDINGS[job.end_reason][1]} The logs show no failure, and cannot tell if a rank was slow.")
    elif job.verdict == "unknown":
        no_end = "" if job.ended else " It has not said that it ended."
        _say(f"  The logs cannot tell whether this job is healthy.{no_end}")


def _print_headline(job: JobSummary) -> None:
    from rich.text import Text

    size = [counted(job.ranks, "rank") + (f" on {counted(job.nodes, 'node')}" if job.nodes else "")]
    size = size if job.ranks else []
    if job.steps:
        size.append(steps_done(job))
    if job.end_reason not in (None, "finished"):
        size.append(f"ended: {job.end_reason}".replace("_", " "))
    name = _one_line(job.job) + (f" (attempt {job.attempt})" if job.attempt else "")
    verdict = (job.verdict.upper(), f"bold {_VERDICT_STYLES[job.verdict]}")
    console().print(Text.assemble((name, "bold"), ": ", verdict, f"  {', '.join(size)}"))


def _print_incidents(findings: list[Finding], job: JobSummary | None) -> None:
    incidents = defaultdict(list)
    for finding in sorted(findings, key=urgency):
        incidents[finding.incident or finding.id, finding.status, finding.review == "wrong"].append(finding)
    past = [incident for incident in incidents.values() if incident[0].status != "open"]
    _say("")
    for incident in [one for one in incidents.values() if one[0].status == "open"] + past[:_PAST_SHOWN]:
        _print_incident(incident, job)
    if len(past) > _PAST_SHOWN:
        _say(f"  {len(past) - _PAST_SHOWN:,} more are over; --json lists all.\n")


def _print_incident(findings: Sequence[Finding], job: JobSummary | None) -> None:
    from rich.text import Text

    lead = findings[0]
    is_open = lead.status == "open"
    title = KINDS[lead.kind].title.capitalize() + (f": {blamed}" if (blamed := culprits(findings)) else "")
    tags = [] if lead.cause == "unknown" else [f"cause: {lead.cause}"]
    tags += [] if is_open else ["marked wrong" if lead.review == "wrong" else lead.status]
    tags.append(", ".join(finding.id[:_ID_SHOWN] for finding in findings[:3]))
    style = f"bold {_ACTION_STYLES[lead.action]}" if is_open else "bold"
    console().print(Text.assemble("  ", (_one_line(title), style), (plain(f"  [{'; '.join(tags)}]"), "dim")))

    advice = lead.evidence.advice if is_open else ""
    restart = "" if lead.review == "wrong" else restart_sentence(lead)
    _print_fields(
        [
            ("Review", "\n".join(dict.fromkeys(review(one) for one in findings if one.review))),
            ("Why", "\n".join(why(findings))),
            ("Devices", listed([device for finding in findings for device in finding.devices])),
            ("Suspects", listed(sorted({name for finding in findings for name in finding.suspects}))),
            ("Cost", cost(findings)),
            ("When", period(lead)),
            (
                "Log",
                "\n".join(list(dict.fromkeys(q for each in findings for q in each.quotes))[:_QUOTES_SHOWN]),
            ),
            ("Do", "\n".join(filter(None, [next_step(findings, job), advice, restart]))),
        ]
    )


def _print_fields(fields: Iterable[tuple[str, str]]) -> None:
    from rich.padding import Padding
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True, min_width=4)
    grid.add_column(overflow="fold")
    for label, text in fields:
        if text:
            grid.add_row(label, plain(text), style="bold" if label == "Do" else None)
    console().print(Padding(grid, (0, 0, 0, 4), expand=False))
    _say("")


def _print_series(series: Series) -> None:
    points = list(zip(series.steps, series.values, series.peers, strict=False))
    if len(points) > _STEPS_SHOWN:
        points = [points[round(i * (len(points) - 1) / (_STEPS_SHOWN - 1))] for i in range(_STEPS_SHOWN)]
    longest = max(value or 0 for _, value, _ in points)
    rows = []
    for step, value, peers in points:
        bar = "#" * round(_BAR_WIDTH * value / longest) if value and longest > 0 else ""
        ratio = f"{value / peers:.2f}x" if value is not None and peers else None
        rows.append((step, number(value), number(peers), ratio, bar))
    title = series.label[:1].upper() + series.label[1:] + (f" ({series.unit})" if series.unit else "")
    _print_section(title, ["step", "value", "peers", "ratio", ""], rows)


def _print_stacks(evidence: Evidence) -> None:
    groups = zip(evidence.stacks, diverging_frames([one.stack for one in evidence.stacks]), strict=True)
    _print_section(
        "Where the ranks are",
        ["who", "stack, from where they differ"],
        [(rank_list(one.ranks, one.count, most=4), "\n".join(frames)) for one, frames in groups],
    )
    spots = zip(evidence.hotspots, diverging_frames([one.stack for one in evidence.hotspots]), strict=True)
    _print_section(
        "Where its time goes",
        ["share", "peers", "stack, from where they differ"],
        [(f"{one.share:.0%}", f"{one.peers:.0%}", "\n".join(frames)) for one, frames in spots],
    )


def _print_section(title: str, header: list[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_table(header, rows, title)
        _say("")


def _waiting(evidence: Evidence) -> str:
    if not evidence.waiting_count:
        return ""
    return f"{rank_list(evidence.waiting, evidence.waiting_count)}; not at fault"


def _one_line(text: str) -> str:
    return plain(text).replace("\n", "\\n")


def _say(text: str, style: str | None = None) -> None:
    console().print(plain(text), style=style, soft_wrap=True)
