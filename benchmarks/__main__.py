import json
from pathlib import Path

import click
import uvloop

from benchmarks.load import Target
from benchmarks.measures import MEASURES
from benchmarks.stack import start_stack
from gateway_service.runtime.serving import allow_open_files


@click.command()
@click.argument("measures", nargs=-1, type=click.Choice(list(MEASURES)))
@click.option(
    "--peer",
    type=(str, str, int, str),
    multiple=True,
    metavar="NAME URL PID CREATE_URL",
    help="Another gateway to load. URL is its base URL with {session} in it; CREATE_URL may be empty.",
)
@click.option("--engine-port", type=int, help="Where the scripted engine listens, for peers to call.")
@click.option("--out", type=click.Path(path_type=Path), default="out/benchmark.json", show_default=True)
def main(measures, peer, engine_port, out):
    """Measure the gateway beside a bare relay (Linux only). With no MEASURES, all of them."""
    peers = [Target(name, [url], [pid], create_url or None) for name, url, pid, create_url in peer]
    results = {}
    allow_open_files()
    for name in measures or MEASURES:
        results[name] = uvloop.run(measure(name, peers, engine_port))
        show(name, results[name])
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1))


async def measure(name, peers, engine_port):
    async with start_stack(engine_port) as stack:
        return await MEASURES[name](stack, [await stack.gateway(), await stack.relay(), *peers])


def show(name, results):
    click.secho(name, bold=True)
    floor = results.get("relay", {})
    for target, figures in results.items():
        cells = []
        for figure, value in figures.items():
            if isinstance(value, list):
                turns = sorted({1, 2, len(value) // 2, len(value)})
                cells.append(", ".join(f"turn {turn}: {value[turn - 1]:.2f}" for turn in turns))
            elif value or isinstance(value, int):
                ratio = (
                    f" ({value / floor[figure]:.2f}x relay)"
                    if floor.get(figure) and figures is not floor
                    else ""
                )
                cells.append(f"{figure} {value:.2f}{ratio}")
        click.echo(f"  {target:35} {'; '.join(cells)}")


if __name__ == "__main__":
    main()
