"""The source keeps the rules that the import linter can't see."""

import collections
import re
from pathlib import Path

import kdstore


def test_no_name_stands_for_two_classes():
    sources = [path.read_text("utf-8") for path in Path(kdstore.__file__).parent.rglob("*.py")]
    names = collections.Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE))

    assert names["Index"] == 1 and [name for name, count in names.items() if count > 1] == []
