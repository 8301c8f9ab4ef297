"""docs/reference.md is what the source gives, and is sound Markdown with a place for everything."""

import re
from collections import Counter

import pytest
from markdown_it import MarkdownIt

from docs import make_reference
from docs.make_reference import (
    INTERNAL,
    PAGE,
    all_members,
    built_in_options,
    commands,
    inline,
    own_flags,
    prose,
    public_names,
    reference,
    shown_members,
    table,
)
from rollgym import Env, ToolEnv
from rollgym.core.reading_settings import DECLARED
from rollgym.envs.mix import RouteSettings
from tests.test_links import anchors_of, tokens_of

MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


def test_the_reference_is_what_the_source_gives():
    is_current = PAGE.read_text("utf-8") == reference()  # pytest would take long to show a difference
    assert is_current, "docs/reference.md is out of date; run `make docs`"


def test_every_option_setting_and_flag_is_described():
    options = built_in_options() | {"a route of mix": RouteSettings}
    missing = [
        f"{name}: {field}"
        for name, kind in options.items()
        for field in kind.__struct_fields__
        if not all_members(kind)[field].about
    ]
    missing += [f"setting: {name}" for name, setting in DECLARED.items() if not setting.about.help]
    for name, command in commands().items():
        missing += [f"rollgym {name} {flag.opts[0]}" for flag in command.params if not flag.help]
    assert missing == [], "give each option a `#:` comment, and each setting and flag its help"


def test_each_anchor_leads_to_what_it_names():
    tokens = tokens_of(PAGE)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    assert [name for name, count in Counter(map(str.lower, headings)).items() if count > 1] == []
    by_anchor = dict(zip(anchors_of(PAGE), headings, strict=True))
    wanted = ["Settings", *(f"rollgym {name}" for name in commands())]
    wanted += [f"{name} options" for name in built_in_options()]
    wanted += public_names("rollgym").keys() - {"tool"}
    assert [by_anchor.get(heading.lower().replace(" ", "-")) for heading in wanted] == wanted


def test_the_page_holds_no_html_and_nothing_of_one_machine():
    tokens = [one for token in tokens_of(PAGE) for one in (token, *(token.children or ()))]
    assert [token.content for token in tokens if token.type.startswith("html")] == []
    assert re.findall(r".*(?: at 0x|<factory>|<class |PosixPath|\{'\w+', ).*", PAGE.read_text("utf-8")) == []


@pytest.mark.parametrize(
    "text",
    [
        "<answer>a | b</answer> &amp; <!-- c -->",
        "2 * 3 * 4, **settings and *rest*, _a_ and __init__, ~~b~~",
        r"[a](b) ![c](d) \n \| and one `",
        "# a",
        "> a",
        "- a",
        "1. a",
        "---",
    ],
)
def test_text_stays_text(text):
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert MARKDOWN.render(inline(text)) == f"<p>{escaped}</p>\n"
    assert f"<td>{escaped}</td>" in MARKDOWN.render(table(["A"], [[inline(text)]]))


def test_code_and_lists_keep_their_form():
    docstring = "Give `<a> | *b`,\nas in:\n\n    x = '```'\n\n    y = 2\n\nThen:\n- one\n  <more>\n- two"
    assert MARKDOWN.render("\n\n".join(prose(docstring))) == (
        "<p>Give <code>&lt;a&gt; | *b</code>, as in:</p>\n"
        "<pre><code class=\"language-python\">x = '```'\n\ny = 2\n</code></pre>\n"
        "<p>Then:</p>\n<ul>\n<li>one &lt;more&gt;</li>\n<li>two</li>\n</ul>\n"
    )
    assert "<td><code>a | b</code></td>" in MARKDOWN.render(table(["A"], [[inline("`a | b`")]]))


def test_a_member_is_shown_on_the_first_public_class_that_has_it():
    of_env, of_tool_env = ({member.name for member in shown_members(kind)} for kind in (Env, ToolEnv))
    assert {"areset", "snapshot", "forfeit_reward"} <= of_env
    assert "rollgym_binding" not in of_env
    assert "grade" in of_tool_env
    assert of_env.isdisjoint(of_tool_env)


def test_only_flags_that_come_from_settings_are_left_to_that_table():
    flags = {name: {flag.name for flag in own_flags(command)} for name, command in commands().items()}
    assert "max_turns" not in flags["run"]
    assert "patience" in flags["run"]
    assert "seed" in flags["probe"]


def test_every_member_that_is_left_out_exists():
    for name, members in INTERNAL.items():
        assert set(members.split()) <= all_members(public_names("rollgym")[name]).keys()


def test_a_public_name_without_a_subject_is_refused(monkeypatch):
    monkeypatch.setitem(make_reference.SUBJECTS, "Results", "Run TrainingRecord")
    with pytest.raises(LookupError, match="add Trajectory to SUBJECTS"):
        reference()
