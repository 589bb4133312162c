"""The README, the manual and their blocks of code."""

import re

import pytest

from tests.support.programs import ROOT

PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
_FENCED = re.compile(r"```(\w*)\n(.*?)```", re.S)


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (its_language, code) in enumerate(_FENCED.findall(page.read_text()))
        if its_language == language
    ]


def block(beginning, language="sh"):
    """The one block that begins so."""
    codes = {each.values[0].strip() + "\n" for each in blocks(language)}
    (found,) = {code for code in codes if code.startswith(beginning)}
    return found
