"""The manual's pages, taken apart as a Markdown renderer would."""

import re
import shlex

from markdown_it import MarkdownIt

from support.commands import ROOT

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def links(page):
    """To pictures too."""
    return [target for token in _inline(page) if (target := token.attrs.get("href") or token.attrs.get("src"))]


def anchors(page):
    tokens = _tokens(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def spans(page):
    """What stands in backticks."""
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def blocks(page, language=None):
    """A block that names no language, such as an indented one, is YAML if it begins with a key."""
    found = [token for token in _tokens(page) if token.type in ("fence", "code_block")]
    return [
        token.content
        for token in found
        if language in (None, token.info or ("yaml" if re.match(r"[a-z_]+:\s", token.content) else ""))
    ]


def command_lines(page, program):
    """The arguments of each, and whether it stands in a block, where it must be complete."""
    lines = [(line, True) for block in blocks(page) for line in block.replace("\\\n", " ").splitlines()]
    for line, whole in [*lines, *((span, False) for span in spans(page))]:
        if re.match(rf"\s*(\.venv/bin/)?{program} ", line):
            yield shlex.split(line.partition(" > ")[0], comments=True)[1:], whole
