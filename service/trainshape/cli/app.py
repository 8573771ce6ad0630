"""The entry point: the commands, their environment variables, and exit statuses."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from trainshape.cli import (
    batches,
    browse,
    changes,
    coverage,
    files,
    health,
    launch,
    select,
    serve,
    slots,
    unshard,
)
from trainshape.cli.options import expand_groups
from trainshape.domain.errors import NoTrainingConfiguration, TrainshapeError, plain

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Jobs": [select.select, launch.launch, slots.slots, batches.batches, unshard.unshard],
    "Reading the catalog": [
        select.explain,
        browse.list_versions,
        browse.show,
        coverage.coverage,
        browse.demand,
        browse.events,
    ],
    "Changing the catalog": [
        changes.apply,
        changes.validate,
        changes.revoke,
        files.export,
        files.lint,
        files.schema,
    ],
    "Running the service": [serve.serve, serve.migrate, serve.copy, serve.token, health.health],
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trainshape {version('trainshape')}")
        raise typer.Exit


def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Validated training shapes: select one for a job, plan its launch, and run the catalog.

    Every option of a command is also a variable: --database is TRAINSHAPE_DATABASE.
    """


def build() -> Any:
    """The command tree."""
    app = typer.Typer(
        callback=_root, add_completion=False, no_args_is_help=True, rich_markup_mode="rich"
    )
    for panel, commands in _PANELS.items():
        for command in commands:
            name = command.__name__.partition("_")[0]
            app.command(name, rich_help_panel=panel)(expand_groups(command))
    group: Any = typer.main.get_command(app)
    for built in group.commands.values():
        for option in built.params:
            if flags := [flag for flag in option.opts if flag.startswith("--")]:
                option.envvar = "TRAINSHAPE_" + flags[0][2:].replace("-", "_").upper()
                option.show_envvar = False
                if option.is_flag:
                    option.metavar = ""  # Help would show `<bool>`, as if it took a value.
    return group


def main(arguments: list[str] | None = None) -> None:
    """Exits 0 when done, 1 when refused or nothing was found, and 2 on wrong usage."""
    # gRPC's core would print its own lines between our messages, and into the JSON log.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        build().main(arguments, prog_name="trainshape")
    except TrainshapeError as error:
        _fail(_describe(error))
    except OSError as error:
        _fail([f"{error.filename}: {error.strerror}" if error.filename else str(error)])
    except UnicodeEncodeError as error:
        _fail([f"{error.object[error.start : error.end]!a} is not {error.encoding} text"])


def _describe(error: TrainshapeError) -> list[str]:
    lines = error.message.split("\n")
    lines += [f"  {each.field}: {each.description}" for each in error.violations[1:]]
    if error.request_id:
        lines.append(f"({error.reason}, request {error.request_id})")
    if isinstance(error, NoTrainingConfiguration):
        lines.append("`trainshape explain`, with the same job, shows an operator why.")
    return lines


def _fail(lines: list[str]) -> None:
    print("error: " + "\n".join(map(plain, lines)), file=sys.stderr)
    sys.exit(1)
