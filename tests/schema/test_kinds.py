from typing import get_args

from laggard.schema.findings import Kind
from laggard.schema.kinds import KINDS
from tests.support import ROOT


def test_every_kind_has_its_meaning_and_is_documented():
    assert list(KINDS) == list(get_args(Kind))
    manual = (ROOT / "docs/results.md").read_text()
    assert [kind for kind in KINDS if f"`{kind}`" not in manual] == []
