"""GPU and NVSwitch errors, which NVIDIA's drivers write to the kernel log."""

import re
from dataclasses import dataclass, replace

from laggard.files.input_file import InputFile
from laggard.ingest.merge.quotes import Quote
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.readers.common.first_error import first_error
from laggard.ingest.readers.common.node_names import known_spelling, node_in_path, pci_slot
from laggard.ingest.readers.common.timestamps import dated_ns, in_year_near, syslog_ns
from laggard.schema import xids
from laggard.schema.wording import counted

_MARKS = ("NVRM: ", ": SXid (")
_BUS = r"(?P<bus>[0-9A-Fa-f:.]{4,20})"
_ERRORS = (
    re.compile(rf"NVRM: Xid \((?:PCI:)?{_BUS}(?: [^)]*)?\): (?P<code>\d{{1,5}})\b"),
    re.compile(r"nvidia-nvswitch\d*: SXid \([^)]*\): (?P<code>\d{5}), Fatal"),
    re.compile(rf"NVRM: (?:GPU (?:at )?{_BUS}:? .*)?.*fallen off the bus"),
)
# The driver spreads one message over three lines, and names the GPU in the first.
_LOST_GPU = re.compile(rf"NVRM: The NVIDIA GPU {_BUS}")
_OFF_THE_BUS = 79
# syslog and journalctl name the host before "kernel:"; pdsh and clush put it first.
_HOST = re.compile(
    r"\d(?:Z|\]|) (?P<syslog>[A-Za-z][\w.\-]*) kernel:|^(?P<fanned>(?!kernel:|NVRM:)[A-Za-z][\w.\-]*): "
)
_UPTIME = re.compile(r"\[ *(\d{1,9})\.\d{6}\]")

_HOUR_NS = 3600 * 10**9
_HISTORY_NS = 24 * _HOUR_NS
"""An error longer before the job's end, or before the log's own, is history."""
_SAME_MOMENT_NS = 120 * 10**9
_WIDEST_ZONE_HOURS = 14


@dataclass(frozen=True)
class _DriverError:
    node: str
    bus: str | None
    code: int
    prefix: str
    quote: Quote
    time_ns: int = 0


def read_kernel_logs(sources: list[InputFile], out: RowSink) -> None:
    nodes, job_ns = out.nodes(), out.latest_ns()
    jobs = [attempt for attempt in out.attempts.values() if attempt.job is not None]
    reason, message = first_error(max(jobs, key=lambda attempt: attempt.attempt, default=None))
    has_own_error = reason == "out_of_memory" or (reason == "software" and "cuda" not in message.lower())

    def read_log(source: InputFile) -> None:
        found, last_line = _scan(source, nodes, out)
        # An error that cannot be compared with the job's end does not outweigh one of the program's own.
        is_job_dated = job_ns > _HISTORY_NS or out.yearless_end_ns is not None
        current = [e for e in found if not has_own_error or (is_job_dated and _date(e.prefix, job_ns))]
        current = _latest_burst(current) if jobs else current
        dated = [(error, _time_of(error.prefix, last_line, job_ns, out)) for error in current]
        errors = [replace(error, time_ns=time_ns) for error, time_ns in dated if time_ns is not None]
        if old := len(found) - len(errors):
            out.note(f"{source.path}: passed over {counted(old, 'GPU error')} as history.")
        if found and not errors:
            out.emit(source, "gpus", {"node": [found[0].node], "time_ns": job_ns})
        _emit(source, errors, out)

    for source in sources:
        with out.guard(source):
            read_log(source)


def _scan(source: InputFile, nodes: set[str], out: RowSink) -> tuple[list[_DriverError], str]:
    """The errors, and the log's last line that has a time."""
    path_node = node_in_path(source, nodes)
    errors, lost_bus, last_line, first_number = [], None, "", 1
    for chunk in source.chunks(keep_returns=True):
        lines = chunk.split("\n") if any(mark in chunk for mark in _MARKS) else []
        for number, line in enumerate(lines, first_number):
            if "NVRM: " not in line and "SXid" not in line:
                continue
            line = line[:1000]
            lost_bus = lost["bus"] if (lost := _LOST_GPU.search(line)) else lost_bus
            if not (found := next(filter(None, (pattern.search(line) for pattern in _ERRORS)), None)):
                continue
            prefix, groups = line[: found.start()][:200], found.groupdict()
            host = _HOST.search(prefix)
            node = known_spelling(host["syslog"] or host["fanned"], nodes) if host else path_node
            if node is None:
                out.note("A kernel log does not say which node it is from; name each file after its node.")
                node = source.path.name.partition(".")[0]
            bus = (groups["bus"] or lost_bus) if "bus" in groups else None
            code = int(groups.get("code", _OFF_THE_BUS))
            errors.append(_DriverError(node, bus, code, prefix, Quote(source.path, number, line)))
        first_number += chunk.count("\n")
        tail = reversed(chunk[-8000:].split("\n"))
        last_line = next((line for line in tail if _UPTIME.search(line[:80]) or _date(line, 0)), last_line)
    return errors, last_line[:80]


def _date(text: str, job_ns: int) -> int | None:
    return dated_ns(text[:200]) or syslog_ns(text, job_ns)


def _latest_burst(errors: list[_DriverError]) -> list[_DriverError]:
    """Of the errors with no date, only those within an hour of the last can all be at the job's end."""
    uptimes = [None if _date(error.prefix, 0) else _UPTIME.search(error.prefix) for error in errors]
    last_s = {error.node: int(uptime[1]) for error, uptime in zip(errors, uptimes, strict=True) if uptime}
    return [
        error
        for error, uptime in zip(errors, uptimes, strict=True)
        if not uptime or (last_s[error.node] - int(uptime[1])) * 10**9 <= _HOUR_NS
    ]


def _time_of(prefix: str, last_line: str, job_ns: int, out: RowSink) -> int | None:
    """On the job's clock, or None for an error that is history."""
    if time_ns := _date(prefix, job_ns):
        if job_ns > _HISTORY_NS:
            time_ns = _in_zone_of_job(time_ns, job_ns)
            return time_ns if job_ns - time_ns <= _HISTORY_NS else None
        last_ns = _date(last_line, job_ns) or time_ns
        end_ns = (out.yearless_end_ns and in_year_near(out.yearless_end_ns, last_ns)) or last_ns
        return time_ns if abs(end_ns - time_ns) <= _HISTORY_NS else None
    out.note("A GPU error has no date; save the kernel log with `journalctl -k -o short-iso`.")
    uptime, last_uptime = _UPTIME.search(prefix), _UPTIME.search(last_line)
    age_ns = (int(last_uptime[1]) - int(uptime[1])) * 10**9 if uptime and last_uptime else 0
    return job_ns if age_ns <= _HISTORY_NS else None


def _in_zone_of_job(time_ns: int, job_ns: int) -> int:
    """Launchers print local time with no zone. An error whole hours from the job's end was at its end."""
    hours = round((job_ns - time_ns) / _HOUR_NS)
    shifted_ns = time_ns + hours * _HOUR_NS
    is_same_moment = abs(hours) <= _WIDEST_ZONE_HOURS and abs(job_ns - shifted_ns) <= _SAME_MOMENT_NS
    return shifted_ns if is_same_moment else time_ns


def _emit(source: InputFile, errors: list[_DriverError], out: RowSink) -> None:
    gpus = [out.gpu_at_slot.get((error.node, pci_slot(error.bus))) if error.bus else None for error in errors]
    if any(error.bus and gpu is None for error, gpu in zip(errors, gpus, strict=True)):
        out.note(
            "An Xid line names its GPU by PCI address only; add that node's "
            "`nvidia-smi --query-gpu=index,pci.bus_id,temperature.gpu --format=csv` for the index."
        )
    rows = {
        "node": [error.node for error in errors],
        "gpu": gpus,
        # Rows of one GPU with one time would be taken for repeats.
        "time_ns": [error.time_ns + index for index, error in enumerate(errors)],
        "xid": [error.code for error in errors],
    }
    out.emit(source, "gpus", rows)
    for error in sorted(errors, key=lambda error: -xids.SEVERITIES.index(xids.severity(error.code))):
        out.quotes.hardware[error.node].append(error.quote)
