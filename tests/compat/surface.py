"""Describes what other programs depend on, as short facts about each name.

Both the release and the present code are described by this module, so it imports placerd only by
public names. A later version may add names and facts. It may not lose one, nor add a fact that
starts with `NEEDS`, since callers of the release do not supply what that asks for.
"""

import dis
import importlib
import inspect
import re
import typing

import click
import gymnasium
import msgspec
from msgspec import inspect as schema

NEEDS = "needs "

PUBLIC_MODULES = {
    "agents": "classic dqn policy",
    "core": "board errors objectives observation plan planner prediction profile tuning validation",
    "pipeline": "client client_errors tasks",
    "simulation": "boards held_out joint_env models placement_env scenarios tables traces world",
}
ENVIRONMENTS = {"placerd/Joint-v0": "joint_env", "placerd/Placement-v0": "placement_env"}

_SPECIAL_METHODS = re.compile(r"__(call|enter|exit|iter|next|len|getitem|contains)__")


def breaks(released, present):
    """Each way in which something written for the release would now fail."""
    found = [f"{name} is gone" for name in released if name not in present]
    for name in sorted(released.keys() & present.keys()):
        old, new = released[name], present[name]
        lost = (fact for fact in old if fact not in new and not fact.startswith(NEEDS))
        added = (fact for fact in new if fact not in old and fact.startswith(NEEDS))
        found += [f"{name} has lost: {fact}" for fact in lost]
        found += [f"{name} now {fact}" for fact in added]
    return found


def python_names():
    package = importlib.import_module("placerd.pipeline")
    found = {f"placerd.pipeline.{name}": [] for name in package.__all__ if hasattr(package, name)}
    found["placerd.cli.main.main"] = signature(importlib.import_module("placerd.cli.main").main)
    for folder, names in PUBLIC_MODULES.items():
        for module in (importlib.import_module(f"placerd.{folder}.{n}") for n in names.split()):
            for name, value in vars(module).items():
                if not name.startswith("_") and not isinstance(value, typing.TypeVar):
                    found |= _describe(f"{module.__name__}.{name}", value)
    return found


def environments():
    """A trained agent depends on the spaces of the environment that it was trained in."""
    found = {}
    for name, module in ENVIRONMENTS.items():
        importlib.import_module(f"placerd.simulation.{module}")
        found[name] = [f"is {gymnasium.spec(name).entry_point}"]
    with gymnasium.make("placerd/Joint-v0") as env:
        found["placerd/Joint-v0"] += [
            f"observes {env.observation_space.shape}",
            f"acts in {env.action_space}",
        ]
    return found


def command_line():
    group = importlib.import_module("placerd.cli.main").placerd
    context = click.Context(group)
    commands = {f"placerd {n}": group.get_command(context, n) for n in group.list_commands(context)}
    found = {}
    for name, command in {"placerd": group, **commands}.items():
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        spellings = {f"argument {number}": each for number, each in enumerate(arguments, 1)}
        for option in (each for each in command.params if isinstance(each, click.Option)):
            spellings |= dict.fromkeys(option.opts + option.secondary_opts, option)
        found[name] = [NEEDS + spelling for spelling, each in spellings.items() if each.required]
        found |= {f"{name} {spelling}": _parameter(each) for spelling, each in spellings.items()}
    return found


def metrics(families):
    found = {}
    for family in families:
        for sample in family.samples:
            facts = {f"is a {family.type}", f"has the labels {sorted(sample.labels)}"}
            facts |= {f"has {label}={value}" for label, value in sample.labels.items()}
            found[sample.name] = sorted(facts.union(found.get(sample.name, ())))
    return found


def messages(**types):
    """Messages travel both ways between versions, so they may gain only optional fields.

    Even one more choice for a field is a break: the release refuses the whole message.
    """
    found = {}
    for name, kind in types.items():
        found |= _message(name, schema.type_info(kind))
    return found


def _describe(name, value):
    if inspect.isclass(value) and value.__module__.startswith("placerd."):
        return _class(name, value)
    if inspect.isroutine(inspect.unwrap(value) if callable(value) else value):
        return {name: signature(value) if value.__module__.startswith("placerd.") else []}
    if typing.get_origin(value) is typing.Literal:
        value = typing.get_args(value)
    items = value if isinstance(value, dict | tuple | list) else ()
    return {name: [f"holds {item}" for item in items if isinstance(item, str)]}


def _class(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("placerd.")]
    members = set()
    for base in own:
        members |= {*vars(base), *inspect.get_annotations(base), *_assigned_to_self(base)}
    members = sorted(m for m in members if not m.startswith("_") or _SPECIAL_METHODS.fullmatch(m))

    if getattr(kind, "_is_protocol", False):
        facts = [NEEDS + member for member in members]
    elif issubclass(kind, Exception):
        facts = [f"is a {base.__name__}" for base in kind.__mro__[1:-3]]
    else:
        facts = signature(kind)
    if issubclass(kind, tuple):
        facts.append(f"unpacks into {len(kind._fields)}")
    found = {name: facts}
    for member in members:
        value = getattr(kind, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            found[f"{name}.{member}"] = signature(value)
        else:
            facts.append(f"has {member}")
    return found


def _assigned_to_self(kind):
    if not inspect.isfunction(initialiser := vars(kind).get("__init__")):
        return []
    steps = dis.get_instructions(initialiser)
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def signature(function):
    facts = []
    parameters = inspect.signature(function).parameters.values()
    for place, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append(f"takes any {each.kind.description}")
            continue
        if each.kind != each.KEYWORD_ONLY:
            facts.append(f"takes {each.name} at {place}")
        if each.default is each.empty:
            facts.append(NEEDS + each.name)
        if each.kind != each.POSITIONAL_ONLY:
            facts.append(f"takes {each.name}=")
        if isinstance(each.default, int | float | str):
            facts.append(f"{each.name} defaults to {each.default!r}")
    return facts


def _parameter(parameter):
    facts = [f"accepts {choice}" for choice in getattr(parameter.type, "choices", ())]
    if getattr(parameter, "is_flag", False):
        return ["is a flag"]
    facts.append("takes a value")
    if parameter.multiple or parameter.nargs == -1:
        facts.append("may be repeated")
    if isinstance(parameter.default, int | float | str):
        facts.append(f"defaults to {parameter.default!r}")
    return facts


def _message(name, kind):
    found, facts = {}, [f"is {_outline(kind)}"]
    if isinstance(kind, schema.StructType):
        for field in kind.fields:
            if field.required:
                facts += [NEEDS + field.encode_name, f"always has {field.encode_name}"]
            elif field.default is not msgspec.NODEFAULT:
                facts.append(f"{field.encode_name} defaults to {field.default!r}")
            found |= _message(f"{name}.{field.encode_name}", field.type)
    for inner in _inner_types(kind):
        tag = getattr(inner, "tag", None)
        if tag or _inner_types(inner) or isinstance(inner, schema.StructType):
            found |= _message(f"{name}[{tag or ''}]", inner)
    return {name: facts} | found


def _inner_types(kind):
    single = (getattr(kind, part, None) for part in ("item_type", "key_type", "value_type"))
    return [*getattr(kind, "types", ()), *getattr(kind, "item_types", ()), *filter(None, single)]


def _outline(kind):
    """The type as JSON shows it, with no class's name: those may change."""
    if isinstance(kind, schema.StructType):
        form = "list" if kind.array_like else "object"
        return f"{form} {kind.tag_field}={kind.tag}" if kind.tag else form
    if isinstance(kind, schema.LiteralType):
        return " | ".join(sorted(map(repr, kind.values)))
    if isinstance(kind, schema.UnionType):
        return " | ".join(sorted(map(_outline, kind.types)))
    inner = ", ".join(map(_outline, _inner_types(kind)))
    return type(kind).__name__.removesuffix("Type").lower() + (f"[{inner}]" if inner else "")
