"""The commands that a view prints. Each names the database, so that it runs from any folder."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

# The ones that advice and the log speak of, and that need no argument.
_COMPLETE = ("breaker reset", "doctor", "findings", "nodes", "nodes --all")
_MENTION = re.compile(r"`laggard ([a-z][a-z -]*)`")


@dataclass(frozen=True)
class _Site:
    db: Path
    takes_orders: bool


# Macros see no template's variables, and any of them may print a command or a button.
_SITE: ContextVar[_Site] = ContextVar("site")


@contextmanager
def drawing_for(db: Path, takes_orders: bool) -> Iterator[None]:
    token = _SITE.set(_Site(db.absolute(), takes_orders))
    try:
        yield
    finally:
        _SITE.reset(token)


def takes_orders() -> bool:
    return _SITE.get().takes_orders


def command(words: str, name: str | None = None, blank: str = "") -> Markup:
    """`words` are ours, `name` is a node's or a finding's, and `blank` stands for a file of the user's."""
    db = ["--db", str(_SITE.get().db)]
    names = [] if name is None else [name]
    arguments = [*db, "--", *names] if name and name.startswith("-") else [*names, *db]
    to_fill = Markup(" <var>{}</var>").format(blank) if blank else ""
    return Markup('<code class="command">laggard {}{} {}</code>').format(
        words, to_fill, shlex.join(arguments)
    )


def with_commands(text: str) -> Markup:
    """A command in backticks is made whole. If it needs more than we know, it is only named."""
    parts = _MENTION.split(text)
    parts[1::2] = [
        command(words) if words in _COMPLETE else Markup("Laggard's <code>{}</code> command").format(words)
        for words in parts[1::2]
    ]
    parts[::2] = [_with_code(part) for part in parts[::2]]
    return Markup().join(parts)


def _with_code(text: str) -> Markup:
    parts = re.split("`([^`]+)`", text)
    parts[1::2] = [Markup("<code>{}</code>").format(part) for part in parts[1::2]]
    return Markup().join(parts)
