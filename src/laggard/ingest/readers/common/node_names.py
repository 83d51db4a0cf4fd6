"""Ties output that was taken on one node, and does not say which, to a node and its GPUs."""

import re

from laggard.files.input_file import InputFile


def node_in_path(source: InputFile, nodes: set[str]) -> str | None:
    """The known node that the file or its folders are named after; or the only node there is."""
    for part in reversed(source.path.relative_to(source.folder.parent).parts):
        words = re.split(r"([^A-Za-z0-9]+)", part)[:32]
        runs = {"".join(words[start : stop + 1]) for start in range(0, 32, 2) for stop in range(start, 32, 2)}
        if named := runs & nodes:
            return max(sorted(named), key=len)
    return next(iter(nodes)) if len(nodes) == 1 else None


def known_spelling(host: str, nodes: set[str]) -> str:
    """Tools disagree on whether a host's name has its domain."""
    if host in nodes or not host[:1].isalpha():
        return host
    short = host.partition(".")[0]
    alike = [node for node in nodes if node == short or (short == host and node.startswith(f"{host}."))]
    return alike[0] if len(alike) == 1 else host


def pci_slot(address: str) -> str:
    """`00000000:9B:00.0` and `0000:9b:00` are the same GPU."""
    return ":".join(part.lstrip("0") for part in ["", *address.lower().partition(".")[0].split(":")][-3:])
