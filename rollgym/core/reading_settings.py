"""Makes `Settings` of what a user gave, whether as keywords, as flags or in a file."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec.structs import asdict, fields

from rollgym.core.options import convert, suggestion
from rollgym.core.secrets.hiding import remember
from rollgym.core.settings import About, Settings
from rollgym.errors import InputError, Problems


class Declared(NamedTuple):
    """One setting. It is a field of `Settings`, or of one of its sections, such as `limits`."""

    #: That of its flag and its key.
    name: str
    section: str | None
    field: str
    type: Any
    default: Any
    about: About

    def value_in(self, settings: Settings) -> Any:
        return getattr(getattr(settings, self.section) if self.section else settings, self.field)


def _declared(kind: type[msgspec.Struct], section: str | None = None) -> Iterator[Declared]:
    blank = kind()
    for field in fields(kind):
        if field.name in SECTIONS and section is None:
            yield from _declared(field.type, field.name)
        else:
            about = get_args(field.type)[-1]
            yield Declared(
                about.name or field.name, section, field.name, field.type, getattr(blank, field.name), about
            )


SECTIONS = {field.name: field.type for field in fields(Settings) if get_origin(field.type) is None}
DECLARED = {setting.name: setting for setting in _declared(Settings)}


def read_settings(
    given: Mapping[str, Any], users: Collection[str], problems: Problems | None = None
) -> Settings:
    """Check and convert the settings that a user gave.

    Raises `InputError` with every problem. Given `problems`, it adds to those, and keeps what is sound.

    A setting stands in its section, as in `{"limits": {"turns": 4}}`, or under its flag's name, as in
    `{"max_turns": 4}`. None leaves it unset. One that none of the `users` has a use for is a problem.
    """
    found = Problems() if problems is None else problems
    values: dict[str | None, dict[str, Any]] = {section: {} for section in (None, *SECTIONS)}
    # A section that was made in Python has checked itself.
    made = {name: value for name, value in given.items() if isinstance(value, SECTIONS.get(name, ()))}
    by_name = flatten(given, found)
    for name, value in by_name.items():
        setting = DECLARED[name]
        with found.catch():
            if setting.about.used_by.isdisjoint(users):
                raise InputError(
                    f"`{name}` is a setting for {_listed(setting.about.used_by)}, not for {_listed(users)}"
                )
            if (needed := setting.about.needs) and not by_name.get(needed):
                raise InputError(f"`{name}` has no effect without `{needed}`")
            is_checked = getattr(made.get(setting.section or ""), setting.field, None) is value
            values[setting.section][setting.field] = value if is_checked else _checked(setting, value)
    if problems is None:
        found.raise_any()
    return Settings(**values[None], **{name: kind(**values[name]) for name, kind in SECTIONS.items()})


def flatten(given: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """The values that are set, by the names of their flags."""
    found: dict[str, Any] = {}
    for key, value in given.items():
        with problems.catch():
            for name, inner in _entries(key, value, problems):
                if name in found:
                    problems.append(f"`{name}` is set twice, once under `{DECLARED[name].section}`")
                elif inner is not None:
                    found[name] = inner
    return found


def _entries(key: str, value: Any, problems: Problems) -> Iterator[tuple[str, Any]]:
    key = str(key).replace("-", "_")
    if key in DECLARED:
        yield key, value
        return
    if key not in SECTIONS:
        raise InputError(
            f"there is no setting {key!r}.{suggestion(key, [*DECLARED, *SECTIONS, 'env', 'options'])}"
        )
    inside = {setting.field: setting for setting in DECLARED.values() if setting.section == key}
    listing = ", ".join(inside)
    if isinstance(value, SECTIONS[key]):
        value = {field: own for field, own in asdict(value).items() if own != inside[field].default}
    if not isinstance(value, Mapping | None):
        raise InputError(f"`{key}` is a mapping of {listing}, not {value!r:.60}")
    for written, inner in (value or {}).items():
        if (field := str(written).replace("-", "_")) in inside:
            yield inside[field].name, inner
        else:
            problems.append(
                f"`{key}` has no option {field!r}.{suggestion(field, inside)} Its options: {listing}"
            )


def _checked(setting: Declared, value: Any) -> Any:
    if setting.default == () and not isinstance(value, list | tuple):
        value = [value]
    try:
        converted = convert(value, setting.type)
    except msgspec.ValidationError as error:
        remember({setting.name: value})  # which the error may quote
        kind = get_args(setting.type)[0]
        choices = f". It is one of {', '.join(get_args(kind))}" if get_origin(kind) is Literal else ""
        raise InputError(f"bad value for `{setting.name}`: {error}{choices}") from None
    if setting.section:
        SECTIONS[setting.section](**{setting.field: converted})  # which has checks of its own
    return converted


def _listed(users: Collection[str]) -> str:
    return ", ".join(sorted(users)).replace("grading", "score, probe")


def is_default(name: str, value: Any) -> bool:
    return name in DECLARED and isinstance(value, str | int | float) and value == DECLARED[name].default


def unescaped(separator: str) -> str:
    r"""A step separator as it is typed in a flag or a file, where `\n` stands for a newline."""
    return separator.replace(r"\n", "\n")
