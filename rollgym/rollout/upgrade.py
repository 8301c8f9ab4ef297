"""Brings what earlier releases stored up to date, as it is read. No other module knows of them.

Each function takes and returns plain JSON data. The files themselves are left as they are.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import to_builtins

from rollgym.core.secrets.hiding import without_secrets
from rollgym.core.seeds import derive_seed
from rollgym.errors import InputError
from rollgym.formats.chat_format import ChatFormat
from rollgym.rollout.segments import MID_TURN

Json = dict[str, Any]
#: Gives the format of the model that played a source's tasks, or None for a chat API.
FormatOf = Callable[[str], ChatFormat | None]
# Enough of a prompt's end to see whether its template opened a thought.
_PROMPT_TAIL = 32


def upgrade_description(stored: Json) -> Json:
    """Give a run.json of version 0.1 today's layout."""
    try:
        settings, fingerprints = stored["settings"], stored.setdefault("fingerprints", {})
        stored.setdefault("group_seed", settings.get("seed") or 0)
        if search := settings.pop("step_search", None):
            settings |= {"step_beam": search["width"], "expand": search.get("expand", 4)}
        if (scorer := settings.get("scorer")) and "weight" in scorer:
            settings["scorer_weight"] = scorer.pop("weight")
            settings |= _taken(scorer, step_separator="step_separator")
            fingerprints |= _taken(scorer, code="scorer_code", helpers="scorer_helper_code")
        if isinstance(chat_api := settings.get("chat_api"), dict):
            settings["chat_api"], fingerprints["policy_extra"] = True, without_secrets(chat_api)["extra"]
        for other in stored.get("other_settings", ()):
            upgrade_description(other)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its settings cannot be read: {error!r}") from None
    return stored


def _taken(fields: Json, **new_names: str) -> Json:
    return {new: fields.pop(old) for old, new in new_names.items() if old in fields}


def former_scorer_identities(identity: Json) -> list[Json]:
    """What earlier releases named a scorer's cache for."""
    return [identity, {name: value for name, value in identity.items() if name != "helpers"}]


def upgrade_episode(
    line: Json,
    launches: Sequence[Mapping[str, Any]] | None = None,
    format_of: FormatOf | None = None,
) -> Json:
    """Give an episode of version 0.1 its actions, the parts of its reward, and the like.

    `launches` are its folder's settings, of which a training record may have several. They say which
    metrics are ours. `format_of` gives the model's format for a source, if the reader has it. Without
    that, an action has only the calls that the line shows, and none of the model's own thought markers.
    """
    try:
        sequences = [line, *line.get("later_sequences", ())]
        for segment in (segment for sequence in sequences for segment in _segments(sequence)):
            if segment["origin"] == "env" and segment.get("trim"):
                segment["asks_for_summary"] = True
        line["actions"] = list(_actions(sequences, format_of(line["source"]) if format_of else None))
        _upgrade_outcome(line, launches)
        if launches and line.get("env_seed") is None and (seed := launches[0].get("seed")) is not None:
            # The first release gave the environment each sample's own seed.
            line["env_seed"] = derive_seed(seed, line["source"], line["task_id"], line["sample"])
        if saved := line.get("checkpoint"):
            saved["turn_rewards"] = saved.get("turn_rewards") or [0.0] * len(saved["actions"])
    except KeyError as error:
        raise InputError(f"not a valid trajectory: it lacks {error}") from None
    except (TypeError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"not a valid trajectory: {error}") from None
    return line


def _segments(sequence: Json) -> list[Json]:
    return [*filter(None, [sequence.get("observation")]), *sequence["segments"]]


def _upgrade_outcome(line: Json, launches: Sequence[Mapping[str, Any]] | None) -> None:
    reward, metrics = line["reward"], line["metrics"]
    if line.get("answer") is not None:
        line["answer"] = str(line["answer"])
    if reward is None or launches is None:
        return

    def has(setting: str, metric: str) -> bool:
        in_training = "split" in line  # where another launch may have had the setting
        return any(one.get(setting) for one in launches) and (metric in metrics or not in_training)

    scored, shaped = has("scorer", "scorer"), has("shape", "masked")
    own = metrics["env_reward"] if scored or shaped else reward
    parts = {"grade": own - sum(line.get("turn_rewards", ())), "environment": own, "shaped": shaped}
    if scored:
        score, weights = metrics["scorer"], [one["scorer_weight"] for one in launches if one.get("scorer")]
        weight = min(weights, key=lambda weight: abs((1 - weight) * own + weight * score - reward))
        parts |= {
            "score": score,
            "scorer_weight": weight,
            "scorer_overlong": bool(metrics["scorer_overlong"]),
        }
    line["reward_parts"] = parts
    if has("step_beam", "search_tokens"):
        line["search_tokens"] = int(metrics["search_tokens"])


def _actions(sequences: list[Json], chat: ChatFormat | None) -> Iterator[Json]:
    """The turns, put together from the pieces that aborts and pauses left."""
    in_thought = False
    for sequence in sequences:
        pieces: list[Json] = []
        if "cause" in sequence:
            in_thought = sequence.get("thinking", False)
        elif chat:
            in_thought = chat.markers.opens(chat.tokenizer.decode(sequence["prompt_ids"][-_PROMPT_TAIL:]))
        segments = sequence["segments"]
        for number, segment in enumerate(segments, 1):
            if segment["origin"] == "env":
                if chat:
                    goes_on = in_thought and not (
                        segment.get("messages") or chat.markers.closes(segment["text"])
                    )
                    in_thought = goes_on or chat.markers.opens(segment["text"])
            elif not segment.get("summary"):
                pieces.append(segment)
                if segment["finish"] not in MID_TURN or number == len(segments):
                    action = _action(pieces, sequence["response_ids"], in_thought, chat)
                    in_thought = bool(chat and chat.markers.ends_inside(action["text"], in_thought))
                    pieces = []
                    yield action


def _action(pieces: list[Json], ids: list[int], thinking: bool, chat: ChatFormat | None) -> Json:
    last = pieces[-1]
    text = "".join(piece["text"] for piece in pieces)
    if chat and len(pieces) > 1:  # a piece may end inside a character
        text = chat.tokenizer.decode(ids[pieces[0]["start"] : last["end"]])
    text = text[: len(text) - last.get("trim", 0)]
    made = last.get("message", {}).get("extra", {}).get("tool_calls", ())
    action = {
        "text": text,
        "calls": last.get("tool_calls") or [call["function"] for call in made],
        "finish": "length" if last["finish"] in MID_TURN else last["finish"],
        "thinking": thinking,
        "ranked": [ranked for ranked, _ in last.get("ranked", ())],
    }
    if chat:
        action |= to_builtins({"calls": chat.calls_in(text, thinking), "markers": chat.markers.unless_plain})
    return action
