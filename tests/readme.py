"""The README's examples, and whether a program really prints what they show."""

import re

from tests.support import ROOT

TEXT = (ROOT / "README.md").read_text()
EXAMPLES = {
    command: shown
    for block in re.findall(r"```console\n(.*?)```", TEXT, re.DOTALL)
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
}
"""What is shown after each command."""


def assert_prints(command, said):
    """The README may leave out lines, end one with `...`, and wrap them differently."""
    rest = " ".join(said.split())
    for part in re.split(r"\n|\.\.\.", EXAMPLES[command]):
        if part := " ".join(part.split()):
            _, found, rest = rest.partition(part)
            assert found, f"`{command}` does not print {part!r}:\n{said}"
