"""The fabric that a command is given: a TOML file with `[fabric]`, or a listing of cables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from laggard.fabric import build_fabric
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.fabric.settings import FabricSettings, ListedSettings, fabric_section
from laggard.files.rows import located
from laggard.schema.settings import Settings, parse_settings, read_toml
from laggard.schema.text import read_text


class FabricFile(Settings):
    fabric: FabricSettings


def load_fabric(source: Path | Mapping[str, Any]) -> Clos | RailX:
    """A file is recognised by its content. A mapping has the keys of `[fabric]`."""
    if not isinstance(source, Path):
        return _from_settings({"fabric": dict(source)}, "fabric", Path())
    text = read_text(source)
    if source.suffix == ".toml" or re.search(r"^\s*(\[fabric|fabric\s*[.=])", text, re.MULTILINE):
        return _from_settings(read_toml(source), source, source.parent)
    return build_fabric(ListedSettings(path=str(source)))


def load_switches(source: Path | None) -> Clos | None:
    """For `--fabric`. RailX has no packet switch for a finding to name."""
    fabric = None if source is None else load_fabric(source)
    return fabric if isinstance(fabric, Clos) else None


def _from_settings(data: dict[str, Any], source: object, folder: Path) -> Clos | RailX:
    section = data.get("fabric")
    if isinstance(section, dict):  # Other sections are ignored, so that a scenario file serves too.
        data = {"fabric": fabric_section(section, folder)}
    settings = parse_settings(FabricFile, data, source).fabric
    with located(source):
        return build_fabric(settings)
