"""The manual against the tree that it describes."""

import ast
import re

import pytest

from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
STOPS = re.findall(r"^\| \[`([\w.]+)`\]\((\S+)\)", (ROOT / "docs/life-of-a-token.md").read_text(), re.MULTILINE)
SCREEN = 40  # lines


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_each_stop_of_a_token_is_a_function_that_fits_on_a_screen():
    assert len(STOPS) > 20
    for name, path in STOPS:
        node = ast.parse((ROOT / "docs" / path).read_text())
        for part in name.split("."):
            (node,) = (each for each in node.body if getattr(each, "name", None) == part)
        assert isinstance(node, ast.FunctionDef) and node.end_lineno - node.lineno < SCREEN, name
