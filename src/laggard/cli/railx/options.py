"""What the RailX commands share."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from laggard.schema.errors import LaggardError

if TYPE_CHECKING:
    from laggard.fabric import RailXSettings

Mesh = Annotated[int, typer.Option(help="m: a node is m x m chips.")]
Ports = Annotated[int, typer.Option(help="n: optical ports on each edge of a chip.")]
Radix = Annotated[int, typer.Option(help="R: ports of a circuit switch.")]


def railx_hardware(**given: Any) -> "RailXSettings":
    from laggard.fabric import RailXSettings
    from laggard.schema.settings import parse_settings

    return parse_settings(RailXSettings, given, "options")


def number_pair(option: str, text: str, separator: str, least: int, most: int) -> tuple[int, int]:
    match = re.fullmatch(rf"\s*([0-9]{{1,6}})\s*{separator}\s*([0-9]{{1,6}})\s*", text)
    if not match or not all(least <= int(part) <= most for part in match.groups()):
        raise LaggardError(
            f"{option} {text}: give two numbers from {least} to {most}, joined by '{separator}'"
        )
    return int(match[1]), int(match[2])


def spans(numbers: list[int]) -> str:
    from ClusterShell.RangeSet import RangeSet

    return str(RangeSet(numbers)) if numbers else "none"
