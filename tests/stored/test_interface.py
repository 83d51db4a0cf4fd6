"""Nothing that a release offered may go. Additions pass."""

from pathlib import Path

import pytest

from tests.stored import interface

RELEASED = Path(__file__).with_name("interface.txt").read_text().splitlines()


def gone(released, offered):
    """A line with `needs:` lists what a caller must give. That may shrink, but not grow."""

    def needs(lines):
        split = (line.partition(" needs:") for line in lines)
        return {subject: set(names.split()) for subject, found, names in split if found}

    now = needs(offered)
    grown = [
        f"{one} needs: {now.get(one)}" for one, was in needs(released).items() if not now.get(one, {0}) <= was
    ]
    return [line for line in released if " needs:" not in line and line not in offered] + grown


def check(section, lines):
    released = [line for line in RELEASED if line.startswith(f"{section} ")]
    assert released
    assert gone(released, {f"{section} {line}" for line in lines}) == []


@pytest.mark.parametrize("section", interface.SECTIONS)
def test_nothing_released_is_gone(section, cli, tmp_path):
    check(section, interface.SECTIONS[section](cli, tmp_path))


def test_publish_prints_what_it_printed(cli, site):
    check("kafka-json", interface.published(cli, site.flags))


def test_a_signature_may_gain_only_optional_arguments():
    def lines(function):
        return list(interface.signature("f", function))

    released = lines(lambda a, b=1: None)
    assert not gone(released, lines(lambda a, b=1, c=2, *, d=3: None))
    assert gone(released, lines(lambda a, b=1, *, c: None))
    assert gone(released, lines(lambda a, c=2, b=1: None))
    assert gone(released, lines(lambda a, b=2: None))
    assert gone(released, lines(lambda a: None))
    assert gone(released, [])
