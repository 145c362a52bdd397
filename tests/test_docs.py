"""Every snippet in the README and the manual runs, and prints what the page says."""

import re
import sys
import types

import pytest

from tests.helpers import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
# A block of code, and the block of its output if one follows.
SNIPPET = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda p: p.name)
def test_snippets_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", script)
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    if "\nimport torch\n" in text:
        pytest.importorskip("torch")
    for match in SNIPPET.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start(1))  # So that a traceback has the page's lines.
        exec(compile(padding + match[1], page, "exec"), vars(script))
        assert capsys.readouterr().out == (match[2] or "")


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert not broken
