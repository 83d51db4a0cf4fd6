import re
from collections import Counter

from tests.support import ROOT


def test_no_two_classes_share_a_name():
    sources = (path.read_text() for path in (ROOT / "src").rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
