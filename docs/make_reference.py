"""Writes docs/reference.md from the source's docstrings, `#:` comments and help strings. Run `make docs`.

Whatever the page shows is a promise to users, which tests/test_public_names.py pins.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from enum import Enum
from functools import cache, cached_property
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec
import typer

from rollgym import Tool, make_env
from rollgym.cli import app
from rollgym.core.reading_settings import DECLARED, SECTIONS
from rollgym.core.settings import Settings
from rollgym.envs.mix import MixOptions, RouteSettings
from rollgym.envs.spec import BUILT_IN

PAGE = Path(__file__).with_name("reference.md")
#: Every public name of `rollgym`, in the page's order.
SUBJECTS = {
    "Playing episodes": "Engine RayEngine make_env EnvSpec Limits Sampling Faults",
    "Results": "Trajectory Run TrainingRecord",
    "Writing an environment": "Env ToolEnv AgentEnv Endpoint Defaults check_env",
    "Tasks and turns": "Task Message Rendered Observation Markup Turn Action Call Reward",
    "Constrained turns": "Choices DistinctGroup add_sid_tokens",
    "Built-in environments": "SearchR1 Math Code RecSys Terminal TerminalAgent",
    "Tools": "tool Tool python_tool search_tool mcp_tools shell edit",
    "Containers": "ContainerSpec Container ContainerEngine",
    "Built-in policies": "SGLangPolicy VLLMPolicy TransformersPolicy ChatModel ScriptPolicy",
    "Writing a policy": "Policy Request Generation",
    "Scorers and judges": "Scorer ScorerFormat Score Transcript Judge RankingJudge",
    "Errors": "RollgymError InputError ToolError TooLong Unavailable Refused ServerError",
}
TRAINERS = {"slime": "slime", "verl": "verl", "trl": "TRL", "onerec": "OpenOneRec"}
#: Headings for the names whose anchor another name has.
HEADINGS = {
    "rollgym.tool": "tool (decorator)",
    "rollgym.trainers.onerec.compute_score": "compute_score (OpenOneRec)",
}
#: Members that have no underscore only because rollgym's other modules use them.
INTERNAL = {
    "AgentEnv": "rollgym_programs",
    "ContainerEngine": "has_own_pids",
    "ContainerSpec": "in_workdir",
    "Engine": "clients inherited_template_args is_open of runner",
    "Env": "rollgym_binding",
    "EnvSpec": "env_class generating_sources given routes target task_maker",
    "Judge": "identity",
    "Limits": "compacts over",
    "Observation": "spans",
    "Policy": "next_logprobs reroute",
    "RankingJudge": "identity",
    "Request": "check_ids",
    "Scorer": "identity reduced score_with_notes version",
    "Terminal": "trial",
    "TerminalAgent": "trial",
    "Tool": "bind text_argument",
    "Trajectory": "all_segments is_text",
}
WIDTH = 100

# Reading the source. Types are taken as they are written, since their repr depends on Python's version.


class Member(NamedTuple):
    name: str
    type: str = ""
    about: str = ""
    #: None for a field, an attribute or a property.
    method: Any = None


@cache
def public_names(module: str) -> dict[str, Any]:
    return {name: getattr(import_module(module), name) for name in import_module(module).__all__}


@cache
def source_of(definition: Any) -> tuple[Any, list[str]]:
    """The syntax tree and the lines of a module, a class or a function."""
    text = textwrap.dedent(inspect.getsource(definition))
    tree = ast.parse(text)
    return tree if inspect.ismodule(definition) else tree.body[0], text.splitlines()


def alias_text(name: str, module: ModuleType) -> str | None:
    """What a type alias stands for, which users could not look up. None for any other name."""
    if get_origin(vars(module).get(name)) is None:
        return None
    for node in source_of(module)[0].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return type_text(node.value, module)
        is_ours = isinstance(node, ast.ImportFrom) and str(node.module).startswith("rollgym")
        if is_ours and any(imported.name == name for imported in node.names):
            return alias_text(name, import_module(node.module))
    return None


def type_text(annotation: ast.expr | None, owner: Any) -> str:
    """An annotation without its quotes and metadata, and with its aliases written out."""
    module: Any = inspect.getmodule(owner)

    class Plain(ast.NodeTransformer):
        def visit_Subscript(self, node: Any) -> Any:
            if ast.unparse(node.value) in ("Annotated", "ClassVar"):
                return self.visit(getattr(node.slice, "elts", [node.slice])[0])
            return node if ast.unparse(node.value) == "Literal" else self.generic_visit(node)

        def visit_Constant(self, node: ast.Constant) -> Any:
            return ast.Name(node.value) if isinstance(node.value, str) else node

        def visit_Name(self, node: ast.Name) -> Any:
            return ast.Name(alias_text(node.id, module) or node.id)

        def visit_Attribute(self, node: ast.Attribute) -> Any:
            home = vars(module).get(ast.unparse(node.value))
            return ast.Name((inspect.ismodule(home) and alias_text(node.attr, home)) or ast.unparse(node))

    return ast.unparse(Plain().visit(deepcopy(annotation))) if annotation else ""


def comment_above(line: int, lines: list[str]) -> str:
    above = takewhile(lambda text: text.startswith("#:"), map(str.strip, reversed(lines[: line - 1])))
    return " ".join(text[2:].strip() for text in reversed(list(above)))


def own_members(kind: type) -> Iterator[Member]:
    """What a class's body defines, and those attributes that its methods set under a `#:` comment."""
    tree, lines = source_of(kind)

    def assigned(nodes: Iterable[ast.AST]) -> Iterator[Member]:
        for node in nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                annotation = type_text(getattr(node, "annotation", None), kind)
                yield Member(target, annotation, comment_above(node.lineno, lines))

    yield from assigned(tree.body)
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        value, about = vars(kind)[node.name], inspect.getdoc(getattr(kind, node.name)) or ""
        if isinstance(value, property | cached_property):
            yield Member(node.name, type_text(node.returns, kind), about)
        else:
            yield Member(node.name, "", about, value)
        for member in assigned(node.body):
            if member.about and member.name.startswith("self."):
                yield member._replace(name=member.name.removeprefix("self."))


@cache
def all_members(kind: type) -> dict[str, Member]:
    """A class's members without an underscore: its own, and then those of its bases in rollgym."""
    found: dict[str, Member] = {}
    for base in kind.__mro__:
        if base.__module__.startswith("rollgym"):
            for member in own_members(base):
                found.setdefault(member.name, member)
    return {name: member for name, member in found.items() if not name.startswith("_")}


def public_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__[1:] if public_names("rollgym").get(base.__name__) is base]


def public_parent(kind: type) -> type | None:
    return next(iter(public_bases(kind)), None)


def shown_members(kind: type) -> list[Member]:
    """The members for users that no public base class has."""
    left_out = {*INTERNAL.get(kind.__name__, "").split(), *all_members(public_parent(kind) or object)}
    return [member for name, member in all_members(kind).items() if name not in left_out]


def struct_defaults(kind: Any) -> dict[str, Any]:
    """The default of each field that has one, if this is a `Struct`."""
    if not (inspect.isclass(kind) and issubclass(kind, msgspec.Struct)):
        return {}
    return {
        field.name: field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        for field in msgspec.structs.fields(kind)
        if not field.required
    }


def default_text(value: Any) -> str:
    if isinstance(value, msgspec.Struct) and value == type(value)():
        return f"{type(value).__name__}()"
    return repr(value)


def signature(start: str, definition: Any) -> str:
    """A code block that shows how a class or a function is called."""
    function = definition.__init__ if inspect.isclass(definition) else inspect.unwrap(definition)
    end = ""
    if inspect.isfunction(function) and Path(function.__code__.co_filename).is_file():
        tree = source_of(function)[0]
        arguments = (node for node in ast.walk(tree.args) if isinstance(node, ast.arg))
        types = {node.arg: type_text(node.annotation, function) for node in arguments}
        if not inspect.isclass(definition):
            end = f" -> {type_text(tree.returns, function)}"
    else:  # the constructor is made from the fields
        types = {name: member.type for name, member in all_members(definition).items()}

    parts: list[str] = []
    defaults, last_kind = struct_defaults(definition), None
    for one in inspect.signature(definition).parameters.values():
        if last_kind is one.POSITIONAL_ONLY and one.kind is not last_kind:
            parts.append("/")
        if one.kind is one.KEYWORD_ONLY and last_kind not in (one.KEYWORD_ONLY, one.VAR_POSITIONAL):
            parts.append("*")
        last_kind = one.kind
        if one.name in types:  # which a private field is not
            default = defaults.get(one.name, one.default)
            part = str(one.replace(annotation=one.empty, default=one.empty))
            if types[one.name]:
                part += f": {types[one.name]}"
            parts.append(part if default is one.empty else f"{part} = {default_text(default)}")
    line = f"{start}({', '.join(parts)}){end}"
    if len(line) > WIDTH:
        line = "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){end}"])
    return fenced(line)


# Writing Markdown. A docstring's only markup is backticks, lists with "- ", and indented code.


def fenced(text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}python\n{text}\n{fence}"


def code(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def inline(text: str) -> str:
    """One line in which all but the code in backticks is plain text."""
    special = r"(`+)[^`].*?(?<!`)\1(?!`)|(?P<sign>[\\`*<\[\]&~$]|(?<![^\W_])_|_(?![^\W_])|^[#>+]|^-(?= |-*$))"
    line = re.sub(special, lambda found: "\\" * bool(found["sign"]) + found[0], " ".join(text.split()))
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", line)


def prose(docstring: str | None) -> Iterator[str]:
    """A docstring's paragraphs, lists and code blocks."""
    pieces = re.split(r"(?<=\n\n)((?: {4}.*\n+)+)", f"{docstring or ''}\n")
    for place, piece in enumerate(pieces):
        if place % 2:
            yield fenced(textwrap.dedent(piece).strip())
            continue
        for paragraph in piece.split("\n\n"):
            text, *items = map(inline, re.split(r"(?m)^- ", paragraph))
            yield from filter(None, [text, "\n".join(f"- {item}" for item in items)])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def link(heading: str, text: str | None = None) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text or heading}](#{anchor})"


# The page's sections. Each gives blocks of Markdown.


def commands() -> dict[str, Any]:
    group: Any = typer.main.get_command(app)
    return dict(group.commands)


def own_flags(command: Any) -> list[Any]:
    """A command's arguments and flags, without those that `takes_settings` made from the settings."""
    declared = inspect.signature(inspect.unwrap(command.callback)).parameters
    return [flag for flag in command.params if flag.name in declared or flag.name not in DECLARED]


def placeholder(annotation: Any) -> str:
    """What stands for the value of a flag that has no metavar."""
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    if inspect.isclass(annotation) and issubclass(annotation, Enum):
        return "|".join(str(choice.value) for choice in annotation)
    if get_args(annotation):
        return placeholder(get_args(annotation)[0])
    return {int: "N", float: "X", Path: "PATH"}.get(annotation, "TEXT")


def flag_row(command: Any, flag: Any) -> list[str]:
    value = flag.metavar or placeholder(inspect.signature(command.callback).parameters[flag.name].annotation)
    if flag.param_type_name == "argument":
        usage = flag.metavar or flag.name.upper()
    else:
        usage = ", ".join(flag.opts + flag.secondary_opts) + ("" if flag.is_flag else f" {value}")
    default = getattr(flag.default, "value", flag.default)
    shown = "" if default is None or default is False else code(str(default))
    return [code(usage), "Required" if flag.required else shown, inline(flag.help or "")]


def command_section() -> Iterator[str]:
    for name, command in commands().items():
        yield f"### rollgym {name}"
        yield from prose(command.help)
        yield table(
            ["Argument", "Default", "Meaning"], (flag_row(command, flag) for flag in own_flags(command))
        )
        if len(own_flags(command)) < len(command.params):
            yield f"It also takes the flag of each [setting](#settings) that `{name}` uses."


def users_text(users: frozenset[str]) -> str:
    names = {"run": "run", "play": "play", "grading": "score, probe"} | TRAINERS
    listed = ", ".join(name for user, name in names.items() if user in users)
    return listed.replace("slime, verl, TRL", "trainers")


def settings_section() -> Iterator[str]:
    yield (
        "A setting is a key of a [settings file](settings.md), and a flag of the commands that use it. Those "
        "that `run` uses are also keywords of [Engine](#engine). `limits.turns` is the key `turns` under "
        "`limits`, which is `limits=Limits(turns=...)` in Python."
    )
    derived = {
        one.name: one.opts[0]
        for each in commands().values()
        for one in each.params
        if one not in own_flags(each)
    }
    flags = derived | {"template_args": "--template-arg"}
    rows = []
    for name, setting in DECLARED.items():
        about = setting.about
        comment = all_members(SECTIONS.get(setting.section or "", Settings))[setting.field].about
        rows.append(
            [
                code(f"{setting.section}.{setting.field}" if setting.section else name),
                code(flags[name]) if name in flags else "",
                "" if setting.default in (None, (), {}) else code(repr(setting.default)),
                users_text(about.used_by),
                inline(f"{about.help} {comment}" + (f" Needs `{about.needs}`." if about.needs else "")),
            ]
        )
    yield table(["Setting", "Flag", "Default", "Used by", "Meaning"], rows)


def built_in_options() -> dict[str, type]:
    return {name: make_env(name).env_class.Options for name in BUILT_IN} | {"mix": MixOptions}


def options_table(title: str, kind: type, inherited: type = object) -> str:
    members, defaults = all_members(kind), struct_defaults(kind)
    rows = (
        [
            code(name),
            code(members[name].type),
            code(default_text(defaults[name])) if name in defaults else "Required",
            inline(members[name].about),
        ]
        for name in inspect.signature(kind).parameters
        if not hasattr(inherited, name)
    )
    return table([title, "Type", "Default", "Meaning"], rows)


def options_section() -> Iterator[str]:
    yield "Give an option as `--set NAME=VALUE`, under `options` in a settings file, or to `make_env`."
    options = built_in_options()
    for name, kind in options.items():
        yield f"### {name} options"
        yield from prose(ast.get_docstring(source_of(kind)[0]))
        base = next((other for other in options if options[other] in kind.__mro__[1:]), None)
        if base:
            yield f"It takes the {link(f'{base} options')} too."
        yield options_table("Option", kind, options[base] if base else object)
    yield from prose(ast.get_docstring(source_of(RouteSettings)[0]))
    yield options_table("Key of a route", RouteSettings)


def function_block(name: str, function: Any) -> str:
    start = f"@{type(function).__name__}\n" if isinstance(function, classmethod | staticmethod) else ""
    function = getattr(function, "__func__", function)
    tree = source_of(inspect.unwrap(function))[0]
    decorators = map(ast.unparse, tree.decorator_list)
    start += "".join(f"@{one}\n" for one in decorators if one.endswith(("contextmanager", "abstractmethod")))
    start += "async def" if isinstance(tree, ast.AsyncFunctionDef) else "def"
    return signature(f"{start} {name}", function)


def constructor_fields(kind: Any) -> list[str]:
    """The constructor's parameters, unless it is an exception's or is inherited from a public class."""
    if issubclass(kind, Exception) or kind.__init__ is getattr(public_parent(kind), "__init__", None):
        return []
    return [
        one.name for one in inspect.signature(kind).parameters.values() if one.kind is not one.VAR_KEYWORD
    ]


def attribute_items(kind: type) -> Iterator[str]:
    """The constructor's fields that have a comment, and then the other attributes with their types."""
    fields = constructor_fields(kind)
    members = {member.name: member for member in shown_members(kind) if not member.method}
    for name in fields:
        if name in members and members[name].about:
            yield f"- {code(name)}: {inline(members[name].about)}"
    for name, annotation, about, _ in members.values():
        if name in fields:
            continue
        facts = [code(annotation)] if annotation else []
        if isinstance(value := inspect.getattr_static(kind, name, ...), str | int | float | tuple | None):
            facts.append(f"by default {code(repr(value))}")
        label = f"{code(name)} ({', '.join(facts)})" if facts else code(name)
        yield f"- {label}: {inline(about)}" if about else f"- {label}"


def override_items(kind: type) -> Iterator[str]:
    """The inherited methods of which this class has something of its own to say."""
    inherited = {member.name for parent in public_bases(kind) for member in shown_members(parent)}
    for node in source_of(kind)[0].body:
        if getattr(node, "name", None) in inherited and (about := ast.get_docstring(node)):
            yield f"- {code(f'{node.name}()')}: {inline(about)}"


def cross_references(kind: type) -> Iterator[str]:
    if parent := public_parent(kind):
        yield f"A subclass of {link(parent.__name__)}."
    if kind in SECTIONS.values():
        yield f"Its fields are described under {link('Settings')}."
    for name, (gymnasium_id, target) in BUILT_IN.items():
        if target == f"{kind.__module__}:{kind.__name__}":
            yield f"It takes the {link(f'{name} options')}."
            if gymnasium_id:
                yield f"Its Gymnasium id is `{gymnasium_id}`."


def class_blocks(kind: type) -> Iterator[str]:
    if constructor_fields(kind):
        yield signature(f"class {kind.__name__}", kind)
    yield from prose(inspect.getdoc(kind))
    for node in source_of(kind)[0].body:
        if getattr(node, "name", None) == "__init__":
            yield from prose(ast.get_docstring(node))
    items = [*attribute_items(kind), *override_items(kind)]
    yield from filter(None, [" ".join(cross_references(kind)), "\n".join(items)])
    for member in shown_members(kind):
        if member.method:
            yield f"#### {kind.__name__}.{member.name}"
            yield function_block(member.name, member.method)
            yield from prose(member.about)


def names_section(module: str, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        value = public_names(module)[name]
        yield f"### {HEADINGS.get(f'{module}.{name}', name)}"
        if inspect.isclass(value):
            yield from class_blocks(value)
        elif isinstance(value, Tool):
            yield f"A {link('Tool')} to list in an environment's `tools`. The model reads this description:"
            yield f"> {inline(value.description)}"
            yield f"Its arguments: {', '.join(map(code, value.schema['properties']))}."
        else:
            yield function_block(name, value)
            yield from prose(inspect.getdoc(value))


def reference() -> str:
    if unplaced := public_names("rollgym").keys() - " ".join(SUBJECTS.values()).split():
        raise LookupError(f"add {', '.join(sorted(unplaced))} to SUBJECTS in docs/make_reference.py")
    sections = {
        "Commands": list(command_section()),
        "Settings": list(settings_section()),
        "Options": list(options_section()),
    }
    for title, names in SUBJECTS.items():
        sections[title] = list(names_section("rollgym", names.split()))
    for name, title in TRAINERS.items():
        module = f"rollgym.trainers.{name}"
        opening = [*prose(import_module(module).__doc__), f"Import from `{module}`."]
        sections[f"Training with {title}"] = [*opening, *names_section(module, public_names(module))]

    contents, body = [], []
    for title, blocks in sections.items():
        headings = (block.removeprefix("### ") for block in blocks if block.startswith("### "))
        links = ", ".join(
            link(one, one.removeprefix("rollgym ").removesuffix(" options")) for one in headings
        )
        contents.append(f"- **{link(title)}**: {links}" if links else f"- **{link(title)}**")
        body += [f"## {title}", *blocks]
    introduction = (
        "Every command, setting, option and public name. Import a name from `rollgym`, unless its section "
        "says otherwise. `make docs` writes this page from the source, so make any change there."
    )
    return "\n\n".join(["# Reference", introduction, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8", newline="\n")
