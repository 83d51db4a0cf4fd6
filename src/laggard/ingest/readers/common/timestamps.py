"""Times as logs write them. One with no zone is taken as UTC, so that a replay is the same anywhere."""

import re
from datetime import UTC, datetime, timedelta

from laggard.ingest.merge.sink import RowSink

_DATED = re.compile(
    r"(?<!\d)(2[01]\d\d)[-/](\d\d)[-/](\d\d)[T_ ](\d\d):(\d\d):(\d\d)"
    r"(?:[.,](\d{1,9})\d*)?(?:([+-])(\d\d):?(\d\d))?"
)
_CTIME = re.compile(r"[A-Z][a-z]{2} +\d{1,2} \d\d:\d\d:\d\d 2[01]\d\d")
_SYSLOG = re.compile(r"^[A-Z][a-z]{2} +\d{1,2} \d\d:\d\d:\d\d")
_YEARLESS = re.compile(r"(?<!\d)(\d\d?)[-/]?(\d\d)[ T](\d\d:\d\d:\d\d(?:[.,]\d+)?)")
_EPOCH = datetime.fromtimestamp(0, UTC)


def dated_ns(text: str) -> int | None:
    """The first time in the text that has a year."""
    try:
        if found := _DATED.search(text):
            *clock, fraction, sign, hours, minutes = found.groups("")
            year, month, day, hour, minute, second = map(int, clock)
            zone = timedelta(hours=int(f"{sign}0{hours}"), minutes=int(f"{sign}0{minutes}"))
            return _ns(datetime(year, month, day, hour, minute, second) - zone) + int(fraction.ljust(9, "0"))
        if found := _CTIME.search(text):
            return _ns(datetime.strptime(found[0], "%b %d %H:%M:%S %Y"))
    except ValueError:
        pass
    return None


def syslog_ns(text: str, near_ns: int) -> int | None:
    """The time that starts a syslog line, in the year that puts it nearest to `near_ns`."""
    if not (found := _SYSLOG.match(text)):
        return None
    year = max((_EPOCH + timedelta(seconds=near_ns // 10**9)).year, 2000)
    times = [dated_ns(f"{found[0]} {candidate}") for candidate in (year - 1, year, year + 1)]
    return min((time for time in times if time), key=lambda time: abs(time - near_ns), default=None)


def yearless_ns(text: str) -> int | None:
    """A time like glog's `0312 03:24:17.104`, in an arbitrary leap year. Only differences mean anything."""
    found = _YEARLESS.search(text)
    return dated_ns(f"2000-{found[1]:0>2}-{found[2]} {found[3]}") if found else None


def in_year_near(time_ns: int, near_ns: int) -> int | None:
    """A time from `yearless_ns`, in the year that puts it nearest to `near_ns`."""
    return syslog_ns(f"{_EPOCH + timedelta(seconds=time_ns // 10**9):%b %d %H:%M:%S}", near_ns)


def note_zone(out: RowSink) -> None:
    out.note("Log times that name no zone were read as UTC.")


def _ns(moment: datetime) -> int:
    return (moment.replace(tzinfo=UTC) - _EPOCH) // timedelta(seconds=1) * 10**9
