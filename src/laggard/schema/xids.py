"""What each Xid means, after NVIDIA's Xid catalogue."""

from collections.abc import Iterable
from typing import Literal

Severity = Literal["none", "application", "unlisted", "fatal"]
SEVERITIES: tuple[Severity, ...] = ("none", "application", "unlisted", "fatal")
"""Least severe first."""

_CATALOGUE: tuple[tuple[Severity, tuple[int, ...]], ...] = (
    # The GPU needs a reset, or the node a reboot.
    ("fatal", (46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)),
    # Memory and NVLink errors, each with a procedure of its own.
    ("fatal", (48, 74, *range(144, 151))),
    ("application", (11, 13, 25, 31, 32, 43, 68, 69, 80)),
    # A contained memory error, after which only the application needs a restart.
    ("application", (94,)),
    # These follow an earlier Xid, and say nothing themselves.
    ("none", (45, 154)),
    ("none", (0, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161)),
)
SXIDS = range(10_000, 100_000)
"""An NVSwitch's codes. Only those that its driver calls fatal are recorded."""
_SEVERITY_OF = {code: severity for severity, codes in _CATALOGUE for code in codes}


def severity(code: int) -> Severity:
    """An `unlisted` code makes a GPU a suspect, and only a `fatal` one blames it."""
    return "fatal" if code in SXIDS else _SEVERITY_OF.get(code, "unlisted")


def name(code: int) -> str:
    return f"{'SXid' if code in SXIDS else 'Xid'} {code}"


def worst(codes: Iterable[int]) -> int | None:
    """Of equally severe codes the first, since later ones are often its consequences."""
    return max(codes, key=lambda code: SEVERITIES.index(severity(code)), default=None)
