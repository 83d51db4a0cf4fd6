"""Ground truth: what is really wrong in a recording. Only scoring and training read it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from laggard.schema.errors import LaggardError
from laggard.schema.findings import Cause, Kind
from laggard.schema.settings import Settings, parse_settings
from laggard.schema.text import read_text

TRUTH_FILE = "truth.jsonl"


class Truth(Settings):
    """One fault or look-alike in one attempt. A look-alike lists no node, ranks or links."""

    model_config = ConfigDict(extra="ignore")

    job: str
    attempt: int = 0
    kind: Kind
    cause: Cause | None = None
    node: str | None = None
    ranks: tuple[int, ...] = ()
    links: tuple[str, ...] = ()
    first_step: int | None = None
    last_step: int | None = None
    """None if it lasts to the end."""
    factor: float | None = None
    """The culprit's own time, or its time on the wire, over what it would be without the fault."""

    @property
    def has_culprit(self) -> bool:
        return bool(self.node or self.ranks or self.links)

    def public(self) -> dict[str, Any]:
        """As a line of the file holds it: without what does not apply."""
        return {k: v for k, v in self.model_dump(mode="json").items() if v is not None and v != []}


def write_truth(path: Path, truths: Iterable[Truth]) -> None:
    path.write_text("".join(json.dumps(truth.public()) + "\n" for truth in truths), encoding="utf-8")


def read_truth(path: Path) -> list[Truth]:
    lines = read_text(path).splitlines()
    return [_parse(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def _parse(line: str, place: str) -> Truth:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise LaggardError(f"{place}: not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise LaggardError(f"{place}: expected a JSON object")
    return parse_settings(Truth, {k: v for k, v in fields.items() if v is not None}, place)
