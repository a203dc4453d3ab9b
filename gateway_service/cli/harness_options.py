"""What the commands that start a harness share."""

import click

from gateway_service.cli.client_options import F


def harness_options(command: F) -> F:
    harness = click.option(
        "--harness",
        metavar="NAME",
        help="A ready-made agent, such as claude-code or codex; a wrong name lists them all. Words after -- "
        "are passed on to it. It runs any command that the model writes, with your rights and no sandbox.",
    )
    model = click.option(
        "--harness-model",
        metavar="NAME",
        help="The model that the harness asks for, which picks its entry in --agents.  [default: policy]",
    )
    return harness(model(command))
