import pytest
import typer

from laggard.cli import build_app, main
from laggard.cli.help import SECTIONS

ROOT = typer.main.get_command(build_app())


def leaves(command, path=()):
    children = getattr(command, "commands", {})
    return [leaf for name, one in children.items() for leaf in leaves(one, (*path, name))] or [
        (path, command)
    ]


def help_of(path, capsys):
    with pytest.raises(SystemExit):
        main([*path, "--help"])
    return capsys.readouterr().out


def test_every_command_is_in_one_section(capsys):
    assert sorted(name for names in SECTIONS.values() for name in names if name in ROOT.commands) == sorted(
        ROOT.commands
    )
    said = help_of([], capsys)
    assert all(f"\n{title}:\n" in said for title in SECTIONS)
    assert "...\n" not in said.partition("Options:")[2] + help_of(["node"], capsys).partition("Options:")[2]


def test_every_command_shows_an_example_on_one_line(capsys):
    for path, command in leaves(ROOT):
        (example,) = (line.strip() for line in command.callback.__doc__.splitlines() if "Example:" in line)
        assert f"laggard {' '.join(path)}" in example
        assert example in help_of(path, capsys)
