"""The Python names: where they live, what they take, and their members."""

import inspect
from importlib import import_module
from typing import Unpack, get_args, get_origin

import msgspec

from client_sdk.blobs import ImageSpan, RowImage, StoredExperts
from client_sdk.client import Plan
from client_sdk.export.rows import Limits
from client_sdk.records import PackedRow
from client_sdk.rows.tree import Leaf, Repeat, RowTree, TreeTurn, TurnOutline

PACKAGES = ["client_sdk", "client_sdk.export", "client_sdk.runners", "client_sdk.viewer"]
NAMES = {
    "client_sdk.export.skyrl_hook": "SkyRLGenerator",
    "client_sdk.export.slime_hook": "MilesGenerate SlimeGenerate keep_group post_process_rewards",
    "client_sdk.export.trl_async_hook": "AsyncTrlRollout",
    "client_sdk.export.trl_hook": "TrlRollout WeightSync episode_reward",
    "client_sdk.export.verl_hook": "VerlLoop",
    "client_sdk.export.verl": "QueueRecords",
    "client_sdk.records": "Fork Sampling SessionOptions SessionPage SessionRows SessionSummary "
    "TurnSpan VersionSpan Vocabulary",
    "gateway_service.errors": "StartupError",
    "gateway_service.local_engine.process": "embedded_engine",
    "gateway_service.server": "running",
    "gateway_service.settings": "Settings",
}
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def facts():
    public = {name: import_module(name).__all__ for name in PACKAGES}
    public |= {module: names.split() for module, names in NAMES.items()}
    for module, names in public.items():
        for name in names:
            value = getattr(import_module(module), name)
            yield f"name {module}.{name} is defined in {value.__module__}"
            describe = _class if inspect.isclass(value) else _function
            yield from describe(f"name {value.__module__}.{name}", value)
    # Only their fields are public: the keys of finalize's answers, and the attributes of a row's images.
    in_a_tree = RowTree, TreeTurn, Repeat, Leaf, TurnOutline
    for struct in (PackedRow, *in_a_tree, ImageSpan, StoredExperts, RowImage):
        yield from _parameters(f"name {struct.__module__}.{struct.__name__}", _fields(struct))
    # These hold the defaults of the keywords that signatures take as `**options` and `**limits`.
    for field in (*msgspec.structs.fields(Plan), *msgspec.structs.fields(Limits)):
        if not field.required:
            yield f"keyword {field.name} is by default {field.default!r}"


def _class(name, cls):
    if issubclass(cls, Exception):
        yield from (
            f"{name} is a kind of {base.__name__}" for base in cls.__mro__[1:] if issubclass(base, Exception)
        )
        yield from (f"{name}.{attribute} is an attribute" for attribute in vars(cls("message")))
    own = {key for base in cls.__mro__ if _is_ours(base) for key in vars(base)}
    if issubclass(cls, msgspec.Struct):
        yield from _parameters(name, _fields(cls))
        for field in msgspec.structs.fields(cls):
            own.remove(field.name)
            if field.encode_name != field.name:
                yield f"{name}.{field.name} is encoded as {field.encode_name}"
    elif "__init__" in own and not getattr(cls, "_is_protocol", False):
        yield from _parameters(name, _taken_by(cls.__init__))
    for key in own:
        if key in SPECIAL_METHODS or not key.startswith("_"):
            if callable(member := getattr(cls, key)) and inspect.isroutine(member):
                yield from _function(f"{name}.{key}", member)
            else:
                yield f"{name}.{key} is an attribute"


def _is_ours(cls):
    return cls.__module__.startswith(("client_sdk.", "gateway_service."))


def _function(name, function):
    yield f"{name} is {'an async' if inspect.iscoroutinefunction(function) else 'a'} function"
    yield from _parameters(name, _taken_by(function))


def _taken_by(function):
    return [one for one in inspect.signature(function).parameters.values() if one.name != "self"]


def _fields(struct):
    """A struct's signature hides the defaults that a factory makes."""
    parameters = dict(inspect.signature(struct).parameters)
    for field in msgspec.structs.fields(struct):
        if field.default_factory is not msgspec.NODEFAULT:
            parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    return list(parameters.values())


def _parameters(name, parameters):
    required = []
    for position, one in enumerate(parameters):
        if one.kind is one.VAR_KEYWORD:
            yield from (f"{name} takes {keyword}" for keyword in _keywords(one.annotation))
        elif one.kind is one.VAR_POSITIONAL:
            yield f"{name} takes any arguments from {position}"
        else:
            place = "by name" if one.kind is one.KEYWORD_ONLY else f"at {position}"
            if one.kind is one.POSITIONAL_ONLY:
                place = f"only {place}"
            if one.default is one.empty:
                required.append(f"{one.name} {place}")
            else:
                yield f"{name} takes {one.name}={_shown(one.default)} {place}"
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"


def _keywords(annotation):
    if get_origin(annotation) is not Unpack:
        return ["any keyword"]
    return [f"the keyword {key}" for key in get_args(annotation)[0].__optional_keys__]


def _shown(default):
    # The repr of an empty record would change with each field that it gains.
    if isinstance(default, msgspec.Struct) and default == type(default)():
        return f"{type(default).__name__}()"
    return "<function>" if inspect.isfunction(default) else repr(default)
