"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield urlsplit(target)


def anchors_of(page):
    """The headings' anchors, as GitHub spells them. A repeated one gets a number."""
    seen = Counter()
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def target_of(link, page):
    return (page.parent / unquote(link.path)).resolve() if link.path else page


def broken_links(page):
    for link in links_of(page):
        if link.scheme:
            continue
        target = target_of(link, page)
        if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors_of(target)):
            yield link.geturl()


def test_no_link_is_broken():
    assert [(page.name, link) for page in PAGES for link in broken_links(page)] == []


def test_the_contents_list_every_page():
    contents = ROOT / "docs/README.md"
    listed = {target_of(link, contents) for link in links_of(contents)}
    assert set(ROOT.glob("docs/*.md")) - listed == {contents}


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `reset` and step?\n\n```sh\n# comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#reset-and-step) [c](https://example.com/x) `[d](code.md)`\n\n"
        "| Link |\n| --- |\n| [e](other.md#comment) [f](#bottom) ![g](gone.png) |\n"
    )
    assert list(broken_links(page)) == ["other.md#comment", "#bottom", "gone.png"]
