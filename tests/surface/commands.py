"""The commands, with their flags, defaults and variables."""

import click

from gateway_service.cli import main


def facts():
    context = click.Context(main)
    for name in main.list_commands(context):
        parameters = [one.to_info_dict() for one in main.get_command(context, name).params]
        flags = [one for one in parameters if one["param_type_name"] == "option"]
        arguments = [one for one in parameters if one not in flags]
        required = sorted(max(one["opts"], key=len) for one in parameters if one["required"])
        yield f"command {name} requires {', '.join(required) or 'nothing'}"
        for position, argument in enumerate(arguments):
            yield f"command {name} takes {argument['name']} at {position}, with nargs={argument['nargs']}"
        for flag in flags:
            if not flag["hidden"]:
                yield from (f"command {name} {max(flag['opts'], key=len)} {fact}" for fact in _flag(flag))


def _flag(flag):
    if flag["is_flag"]:
        yield f"is a switch, by default {flag['default'] is True}"
    else:
        yield f"takes a value, by default {flag['default']}"
    for spelling in flag["opts"] + flag["secondary_opts"]:
        if spelling != max(flag["opts"], key=len):
            yield f"has the form {spelling}"
    for choice in flag["type"].get("choices", ()):
        yield f"can be {choice}"
    if flag["multiple"]:
        yield "can be repeated"
    if flag["envvar"]:
        yield f"is read from {flag['envvar']}"
