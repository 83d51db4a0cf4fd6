"""A CSV table with a host and its one to three switches in each row."""

import re
from collections import defaultdict
from pathlib import Path

from laggard.fabric.listings.tiers import Below
from laggard.files.rows import read_rows
from laggard.schema.errors import LaggardError
from laggard.schema.validation import column_name

_TIERS_BY_COLUMN = {
    **dict.fromkeys(("leaf", "asw", "tor", "rack", "switch"), 0),
    **dict.fromkeys(("spine", "psw", "aggregation", "pod"), 1),
    **dict.fromkeys(("core", "dsw"), 2),
}


def _listing_header(cells: list[str]) -> list[str] | None:
    names = [column_name(cell) for cell in cells]
    return names if len(set(names) - {""}) == len(names) - names.count("") > 1 else None


def read_tiers(path: Path, text: str) -> list[Below]:
    rows = (
        read_rows(path, ("a host", "its switches"), header=_listing_header)
        if re.search("[,;\t|]", text)
        else []
    )
    columns = list(rows[0][1]) if rows else [""]
    others = [column for column in columns if column not in _TIERS_BY_COLUMN]
    columns.remove(host_column := others[0] if len(others) == 1 else columns[0])
    if not 1 <= len(columns) <= 3 or "bytes" in columns:  # The second is a flows file, given by mistake.
        raise LaggardError(
            f"{path}: not a fabric. Give a TOML file with [fabric], Slurm's topology.conf or topology.yaml, "
            "the output of ibnetdiscover, or a CSV file with a host and then one to three switches "
            "in each row"
        )
    for place, row in rows:
        if empty := [column for column, value in row.items() if not value]:
            raise LaggardError(f"{place}: '{empty[0]}' is empty")
    if all(column in _TIERS_BY_COLUMN for column in columns):
        columns.sort(key=_TIERS_BY_COLUMN.__getitem__)
    else:  # A lower tier has more switches.
        columns.sort(key=lambda column: -len({row[column] for _, row in rows}))
    chains = [[row[column] for column in (host_column, *columns)] for _, row in rows]
    for tier in range(len(columns) - 1, 0, -1):
        _qualify(chains, tier)
    tiers: list[dict[str, dict[str, None]]] = [defaultdict(dict) for _ in range(3)]
    for chain in chains:
        for switches, below, above in zip(tiers, chain, chain[1:], strict=False):
            switches[above][below] = None
    return [{switch: list(below) for switch, below in switches.items()} for switches in tiers]


def _qualify(chains: list[list[str]], tier: int) -> None:
    """A name that has different hosts under different parents is unique only there, so it is prefixed."""
    hosts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for chain in chains:
        hosts[chain[tier]][chain[tier + 1]].add(chain[0])
    if any(len({frozenset(under) for under in by_parent.values()}) > 1 for by_parent in hosts.values()):
        for chain in chains:
            chain[tier] = f"{chain[tier + 1]}/{chain[tier]}"
