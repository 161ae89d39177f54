"""Runs the examples in the Markdown itself.

A page's `python` blocks run in order, in one namespace and one empty folder. A `yaml` block whose first line is
`# name.yaml` is written to that file, and every rule file must be valid. A `text` block right after a `python`
block holds consecutive lines that it must print, with `...` for those left out.
A block after `<!-- not run -->` is skipped.
"""

import re
import sys
import types
from pathlib import Path

import pytest
import yaml

from gradsurgery._spec.load import RuleFile, load

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, capsys, monkeypatch):
    module = types.ModuleType("my_project")
    monkeypatch.setitem(sys.modules, "my_project", module)
    for skipped, language, code, printed in BLOCK.findall(page.read_text()):
        if language == "yaml" and not skipped:
            named = re.match(r"# (\S+\.yaml)\n", code)
            if named:
                Path(named[1]).write_text(code)
            if {"rules", "log"} & yaml.safe_load(code).keys():
                load(RuleFile(page.name, "", code.encode()), ("my_project",)).document.raise_problems()
        elif language == "python" and not skipped:
            capsys.readouterr()
            exec(compile(code, page.name, "exec"), vars(module))
            output = "".join(f"{line.rstrip()}\n" for line in capsys.readouterr().out.splitlines())
            assert re.search(".*".join(map(re.escape, printed.split("...\n"))), output, re.DOTALL), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in headings]
