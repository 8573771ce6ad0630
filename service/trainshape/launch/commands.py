"""The command lines of the launchers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from trainshape.domain.errors import InvalidArgument, quote
from trainshape.slots import ResolvedSlots

_DEFAULT_PORT = 29_500
# Linux's MAX_ARG_STRLEN, less the closing NUL.
_MAX_ARGUMENT = 131_071
# The launcher starts Python itself, and would look for a script of this name.
_NOT_A_SCRIPT = re.compile(r"-.*|python[0-9.]*|torchrun|deepspeed")
_UNSAFE = re.compile(r"[\0\r\n]")
# What `string.Template` acts on when torchrun fills in its `local_rank` macro.
_TORCHRUN_MACRO = re.compile(r"\$(\$|local_rank\b|\{local_rank\})", re.ASCII)


class Launcher(StrEnum):
    TORCHRUN = "TORCHRUN"
    DEEPSPEED = "DEEPSPEED"


@dataclass(frozen=True)
class Script:
    """What to run, and how. One that could not be launched raises `INVALID_LAUNCH`."""

    command: Sequence[str]
    """A Python script, then its arguments."""
    launcher: Launcher = Launcher.TORCHRUN
    master_port: int = 0
    """0 means 29500."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise InvalidArgument("INVALID_LAUNCH", problem)

    def _problem(self) -> str | None:
        if self.launcher not in tuple(Launcher):
            return f"launcher must be {' or '.join(Launcher)}, not {self.launcher!r}"
        if isinstance(self.command, str):
            return "command must be a list: the script, then each argument"
        if not self.command or not self.command[0].strip():
            return "command needs a Python script, such as train.py"
        if _NOT_A_SCRIPT.fullmatch(self.command[0]):
            return f"command must start with a Python script, not {quote(self.command[0])}"
        for index, argument in enumerate(self.command):
            if _UNSAFE.search(argument):
                return f"command[{index}] must not contain NUL, CR or LF: {quote(argument)}"
        if not 0 <= self.master_port <= 65_535:
            return f"master_port must be from 1 to 65535, not {self.master_port}"
        return None


def launcher_argv(script: Script, used: ResolvedSlots) -> Callable[[int], list[str]]:
    """A function from a node's rank to the launcher's part of its command line, up to `--`."""
    master, slots = next(iter(used.hosts.items()))
    port = script.master_port or _DEFAULT_PORT
    # Without the `--`, a script's option such as `--m` is taken for a launcher's, cut short.
    if script.launcher == Launcher.TORCHRUN:
        return lambda node_rank: [
            "torchrun",
            f"--nnodes={len(used.hosts)}",
            f"--nproc-per-node={len(slots)}",
            f"--node-rank={node_rank}",
            "--rdzv-backend=static",
            f"--master-addr={master}",
            f"--master-port={port}",
            "--",
        ]

    world_info = f"--world_info={used.world_info}"
    if len(world_info) > _MAX_ARGUMENT:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"DeepSpeed's --world_info would take {len(world_info):,} bytes, and Linux starts no "
            f"program with an argument over {_MAX_ARGUMENT:,}; use TORCHRUN",
        )
    return lambda node_rank: [
        *("python", "-u", "-m", "deepspeed.launcher.launch"),
        world_info,
        f"--node_rank={node_rank}",
        f"--master_addr={master}",
        f"--master_port={port}",
        "--",
    ]


def script_argv(script: Script) -> list[str]:
    """The command, written so that the launcher hands it to Python unchanged."""
    if script.launcher != Launcher.TORCHRUN:
        return list(script.command)
    return [
        argument.replace("$", "$$") if _TORCHRUN_MACRO.search(argument) else argument
        for argument in script.command
    ]
