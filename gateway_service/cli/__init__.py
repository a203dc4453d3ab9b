"""The `rollout-gateway` command. A subcommand imports its work late, so the plain install can parse all."""

from importlib import import_module

import click

from gateway_service.errors import StartupError

COMMANDS = ["demo", "serve", "engine", "check", "run", "session", "show", "export"]
EXTRAS = {"demo": "local", "engine": "local", "serve": "server", "check": "server"}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}.{name}").command if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            from client_sdk.optional import extra

            if (name := EXTRAS.get(ctx.invoked_subcommand or "")) is None:
                raise
            raise click.ClickException(f"{error}. {extra(name)}") from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="rollout-gateway")
def main() -> None:
    """Exact token trajectories from unmodified LLM agents. Start with `rollout-gateway demo`."""
