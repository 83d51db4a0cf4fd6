"""How `--help` is laid out."""

import inspect
from typing import Any

import typer
from typer.core import TyperGroup

SECTIONS = {
    "Find out why a job is slow, hung or dead": (
        "replay",
        "explain",
        "findings",
        "compare",
        "report",
        "export",
    ),
    "Watch a cluster live": ("serve", "agent", "worker", "publish", "doctor", "alerts"),
    "Act on nodes and findings": ("nodes", "node", "finding", "sweep", "breaker"),
    "Plan the network": ("plan", "place", "railx"),
    "Try it on an emulated cluster": ("demo", "simulate", "study"),
    "Measure and train the detectors": ("evaluate", "train"),
}
_WHOLE_SENTENCE = 200


class SectionedGroup(TyperGroup):
    """Lists its commands under `SECTIONS`, each with the whole of its first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = {} if ctx.parent else dict(SECTIONS)
        placed = {name for names in sections.values() for name in names}
        sections["Commands"] = tuple(name for name in self.commands if name not in placed)
        width = max(map(len, self.commands))
        for title, names in sections.items():
            rows = [
                (name.ljust(width), self.commands[name].get_short_help_str(_WHOLE_SENTENCE))
                for name in names
                if name in self.commands
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def lay_out_help(app: typer.Typer) -> None:
    app.info.cls = SectionedGroup
    for command in app.registered_commands:
        # Click does not wrap a paragraph that starts with \b, so the example can be pasted.
        command.help = (inspect.getdoc(command.callback) or "").replace("\nExample:", "\n\b\nExample:")
    for group in app.registered_groups:
        if group.typer_instance:
            lay_out_help(group.typer_instance)
