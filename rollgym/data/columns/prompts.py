"""Puts all of a row's problem into its prompt: the question, what it is about, and its input."""

import json
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rollgym.core.task import Message, Prompt, Rendered
from rollgym.data.columns import scope
from rollgym.data.columns.cells import golds_in, holds_nothing, is_number, plain, to_name, unpack
from rollgym.data.columns.names import CONTEXT, INPUT, PROMPT, QUESTION, find, find_each, pick, plain_name
from rollgym.errors import InputError

#: A number, a long word, or a character of a script that has no spaces.
_TERM = re.compile(r"\d+|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]{4,}")
#: What only says where a passage is to be found.
_REFERENCE = re.compile(r"\d+|https?://\S+")
#: The keys under which an object keeps its text.
_TEXT = ("contexts", "sentences", "paragraph_text", "contents", "content", "text", "context", "passage")
#: A prompt that has so much of a passage's start has the passage, which its author may have cut.
_START = 200
_WORD = 20
_FINISHED = re.compile(r"\\boxed\{.*\}|#### *\S|</answer>|```.*```", re.S)


def whole_prompt(prompt: Prompt, row: Mapping[str, Any], *, searches: bool) -> Prompt:
    """The prompt, with the parts of the row that it lacks.

    If the model `searches`, a collection of titled documents is what it has to find, and is left out.
    """
    is_own = find(row, PROMPT) is not None
    question = _question_lacking(prompt, row) if is_own else None
    if question:
        prompt = _with_question(prompt, question)
    left_alone = scope.current().left_alone
    body = None if is_own else pick(row, ("body",))
    if isinstance(body, str) and isinstance(prompt, str) and body.strip() not in prompt:
        prompt = f"{body.strip()} {prompt}"  # a body and its question may be one sentence
    instruction = None if is_own or "instruction" in left_alone else pick(row, ("instruction",))
    if isinstance(instruction, str) and not _has(prompt, instruction):
        prompt = extended(prompt, "instruction", before=f"{instruction.strip()}\n\n")
    for name, key in reversed(find_each(row, CONTEXT).items()):
        # HotpotQA's questions, which have these facts, are written to stand without their documents.
        is_corpus = searches or "supporting_facts" in row
        pieces = [] if name in left_alone else _pieces(row[key], is_corpus)
        if not all(_has(prompt, piece) for piece in pieces):
            passage = "\n\n".join(pieces)
            prompt = extended(prompt, f"column {key!r}", before=f"{passage}\n\n")
    if (given := find(row, INPUT)) and "input" not in left_alone and not holds_nothing(row[given]):
        text = _as_text(row[given])
        if not _repeats(text, prompt, is_own):
            prompt = extended(prompt, f"column {given!r}", after=f"\n\n{text}")
    return prompt


def without_reply(prompt: Prompt, answer: Any) -> Prompt:
    """A set made for fine-tuning ends each conversation with the solution, which is no prefill."""
    if not isinstance(prompt, tuple) or len(prompt) < 2 or prompt[-1].role != "assistant":
        return prompt
    reply = prompt[-1].content
    golds = (re.escape(to_name(gold)) for gold in golds_in(answer) if isinstance(gold, str))
    gives_gold = any(re.search(rf"(?<!\w){gold}(?!\w)", reply, re.I) for gold in golds if len(gold) < _START)
    return prompt[:-1] if gives_gold or _FINISHED.search(reply) else prompt


def _repeats(given: str, prompt: Prompt, is_own: bool) -> bool:
    """Whether an input is in the prompt already, or is the prompt once more, in a template."""
    shorter, longer = sorted((given, text_of(prompt)), key=len)
    # A question may have one word of its input by chance, as "Multiply by 2" has the input 2.
    is_telling = is_own or shorter == longer or len(shorter.split()) > 1 or len(shorter) > _WORD
    return is_telling and _has(longer, shorter)


def text_of(prompt: Prompt) -> str:
    if isinstance(prompt, tuple):
        return "\n".join(message.content for message in prompt)
    return prompt if isinstance(prompt, str) else prompt.text


def extended(prompt: Prompt, what: str, *, before: str = "", after: str = "") -> Prompt:
    """With more text around the question, which is the last user message."""

    def around(text: str) -> str:
        return f"{before}{text.rstrip() if after else text}{after}"

    if isinstance(prompt, str):
        return around(prompt)
    if not isinstance(prompt, Rendered):
        for position, message in reversed(list(enumerate(prompt))):
            if message.role == "user":
                longer = replace(message, content=around(message.content))
                return (*prompt[:position], longer, *prompt[position + 1 :])
    raise InputError(
        f"the prompt lacks the row's {what}, and nothing can be added to it, since it is already rendered "
        "or has no user message. Put all of the problem in the prompt."
    )


def _question_lacking(prompt: Prompt, row: Mapping[str, Any]) -> str | None:
    """The row's question, unless its own prompt asks it, in those words or in others."""
    key, around = find(row, QUESTION), scope.current()
    if key is None or not isinstance(row[key], str) or plain_name(key) in around.left_alone:
        return None
    question: str = row[key].strip()
    if _squeezed(question) in _squeezed(text_of(prompt)):
        return None
    if isinstance(prompt, tuple):
        prompt = "\n".join(message.content for message in prompt if message.role == "user")
    asked = text_of(prompt)
    if not asked.strip() or "{question}" in asked:
        return question
    if around.other_rows and around.other_rows.share_the_prompt():
        return question
    if asked.isascii() and len(asked.split()) < 3:
        return None  # too little to take for an instruction
    terms = set(_TERM.findall(question.casefold()))
    is_reworded = 2 * len(terms.intersection(_TERM.findall(asked.casefold()))) > len(terms)
    # A `query` may be the SQL that is asked for, and a single word is a problem's name.
    is_something_else = plain_name(key) == "query" or re.fullmatch(r"[\w/-]+", question, re.ASCII)
    return None if is_reworded or is_something_else or re.search("[?\uff1f]", asked) else question


def _with_question(prompt: Prompt, question: str) -> Prompt:
    if isinstance(prompt, str) and "{question}" in prompt:
        return prompt.replace("{question}", question)
    if isinstance(prompt, tuple) and prompt[-1].role != "user":
        return (*prompt, Message("user", question))
    return extended(prompt, "question", after=f"\n\n{question}")


def _pieces(value: Any, is_corpus: bool) -> list[str]:
    """The paragraphs in a cell of context. With `is_corpus`, titled documents give none."""
    value = unpack(plain(value))
    if holds_nothing(value) or isinstance(value, int | float):
        return []
    if isinstance(value, str):
        return [] if _REFERENCE.fullmatch(value.strip()) else [value.strip()]
    if (documents := _documents(value)) is not None:
        return [] if is_corpus else [f"{title}\n{_sentences(text)}" for title, text in documents]
    if isinstance(value, Mapping) and (inner := find(value, _TEXT)):
        return _pieces(value[inner], is_corpus)
    if isinstance(value, list) and not any(isinstance(item, list | int | float) for item in value):
        return [piece for item in value for piece in _pieces(item, is_corpus)]
    return [_as_text(value)]


def _documents(value: Any) -> list[tuple[Any, Any]] | None:
    """Each title and text, in the shapes that HotpotQA and its like come in."""
    if isinstance(value, Mapping):
        titles, texts = pick(value, ("title",)), pick(value, _TEXT)
        is_table = isinstance(titles, list) and isinstance(texts, list) and len(titles) == len(texts)
        return list(zip(titles, texts, strict=True)) if is_table else None
    if not isinstance(value, list):
        return None
    documents = []
    for item in value:
        match item:
            case [str(title), [*sentences]]:
                documents.append((title, sentences))
            case {"title": str(title)} if find(item, _TEXT):
                documents.append((title, pick(item, _TEXT)))
            case _:
                return None
    return documents


def _sentences(text: Any) -> str:
    return " ".join(str(part).strip() for part in (text if isinstance(text, list) else [text]))


def _as_text(value: Any) -> str:
    if isinstance(value, str) or is_number(value):
        return to_name(value)
    return json.dumps(plain(value), ensure_ascii=False, default=str)


def _has(prompt: Prompt, text: str) -> bool:
    return _squeezed(text)[:_START] in _squeezed(text_of(prompt))


def _squeezed(text: str) -> str:
    return "".join(text.split()).casefold()
