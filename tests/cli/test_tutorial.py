"""The tutorial and the README, followed from top to bottom."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from ckdsl.cli import main
from support import ROOT, fenced


def ckdsl(line):
    return CliRunner().invoke(main, shlex.split(line)[1:])


@pytest.mark.parametrize(("page", "least"), [("docs/tutorial.md", 12), ("README.md", 3)])
def test_follow(page, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = fenced(page)
    assert len(blocks) >= least
    variables = {}
    for language, text in blocks:
        if language == "ckd":
            Path(re.match(r"# (\S+)", text)[1]).write_text(text)
        elif language == "python":
            exec(text, variables)
        elif language == "console":
            command, _, shown = text.removeprefix("$ ").partition("\n")
            assert ckdsl(command).output.startswith(shown)
        else:
            for line in re.findall(r"^ckdsl .*", text, re.MULTILINE):
                result = ckdsl(line)
                assert result.exit_code == 0, f"{line}\n{result.output}"


def test_every_link_leads_to_a_heading_or_a_file():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_every_page_and_command_can_be_found():
    readme, commands = (ROOT / "README.md").read_text(), (ROOT / "docs/cli.md").read_text()
    assert not [page.name for page in (ROOT / "docs").glob("*.md") if f"docs/{page.name}" not in readme]
    assert not [name for name in main.list_commands(None) if not re.search(rf"## {name}\b|`ckdsl {name}\b", commands)]
