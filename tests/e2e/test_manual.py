"""The manual agrees with what it is made from."""

import functools
import re

import pytest

from bench import report
from tools.devkit.product import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
HEADER = (ROOT / "include/gpuckpt.h").read_text()


def test_the_benchmark_page_shows_the_stored_results():
    assert report.PAGE.read_text() == report.page()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - {"--help", "--json", "--version"}


@functools.cache
def commands(*words):
    """The flags of each command that `--help` shows below `words`."""
    shown = run(*words, "--help").stdout
    below = re.findall(
        r"^  ([a-z-]+)  ", shown.partition("Commands:")[2].partition("\n\n")[0], re.M
    )
    found = {" ".join(words): flags_in(" ".join(re.findall(r"^ +(?:-\w, )?(--\S+)", shown, re.M)))}
    for name in set(below) - {"help"}:
        found |= commands(*words, name)
    return found


def test_the_command_page_has_every_command_and_flag_and_no_other():
    page = (ROOT / "docs/reference/command.md").read_text()
    overview = " ".join(re.findall(r"^\| (`gpuckpt .*?) \|", page, re.M))
    listed = {
        name: set() for name in re.findall(r"`gpuckpt ([a-z][a-z -]*?)(?: [A-Z\[-]|`)", overview)
    }
    for names, rows in re.findall(r"^\| Flag of (.*?) \|.*\n.*\n((?:\|.*\n)+)", page, re.M):
        for name in re.findall(r"`(.*?)`", names):
            listed[name] |= flags_in(" ".join(row.split("|")[1] for row in rows.splitlines()))
    assert listed == {
        name: flags for name, flags in commands().items() if name not in ("", "image", "repo")
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_settings_flags_and_pages_that_exist(page):
    text, settings = page.read_text(), (ROOT / "docs/reference/settings.md").read_text()
    for name in re.findall(r"GPUCKPT_[A-Z][A-Z_]*", text):
        assert f"| `{name}` |" in settings or f" {name} = " in HEADER
    for line in re.findall(r"gpuckpt ([a-z][^`#|;&\n]*)", text):
        if names := [name for name in commands() if name and f"{line} ".startswith(f"{name} ")]:
            assert flags_in(line.partition(" -- ")[0]) <= commands()[max(names, key=len)], line
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}
