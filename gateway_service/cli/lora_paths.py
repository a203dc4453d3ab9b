"""SGLang's `--lora-paths`, for the commands that start the embedded engine."""

import click

FLAG = "--lora-paths"


class TakesLoraPaths(click.Command):
    """SGLang takes many values after one flag, where click wants the flag before each."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            if spread[-2:-1] == [FLAG] and not word.startswith("-"):
                spread.append(FLAG)
            spread.append(word)
        return super().parse_args(ctx, spread)


def folders_by_name(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    folders = {}
    for value in values:
        name, equals, folder = value.partition("=")
        if not name or (equals and not folder):
            raise click.BadParameter(f"{value!r} is not NAME=FOLDER")
        if name in folders:
            raise click.BadParameter(f"two adapters have the name {name!r}")
        folders[name] = folder or name
    return folders
