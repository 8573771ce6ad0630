"""What a launcher is given: the user's script, and where the nodes meet."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.launch.addresses import is_address
from trainshape.v1.enums import Launcher

DEFAULT_PORT = 29_500

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# A launcher starts Python itself, and would look for a script of this name.
_PROGRAMS = re.compile(
    r"python[0-9.]*|torchrun|deepspeed|accelerate|llamafactory-cli|lmf|axolotl|tune|swift|trl"
    r"|megatron|xtuner|litgpt|composer|fabric|colossalai|ray|srun|sbatch|mpirun|mpiexec|horovodrun"
    r"|env|uv|uvx|poetry|conda|pixi|docker|apptainer|singularity|nsys|nohup"
    rf"|{'|'.join(_SHELLS)}|.*\.(sh|bash|sbatch|slurm)"
)
_CONFIGURED_BY_FILE = ("llamafactory-cli", "lmf", "axolotl", "tune")
# Under a launcher, every rank would start all the ranks again.
_LAUNCHER_MODULES = re.compile(
    r"torch\.distributed\.(run|launch)|deepspeed\.launcher\.(runner|launch)"
    r"|accelerate\.commands\.(launch|accelerate_cli)"
)
_MODULE = re.compile(r"\w[\w-]*+(\.[\w-]++)*+")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*+=.*", re.ASCII)
_SHELL_COMMAND_OPTION = re.compile(r"-(?=[a-z]*c)[a-z]++")
_UNSAFE = re.compile(r"[\0\r\n]")


@dataclass(frozen=True)
class Script:
    """What to run, and how. One that could not be launched raises `INVALID_LAUNCH`."""

    command: Sequence[str]
    """A Python script or `-m MODULE`, then its arguments. Under `DIRECT`, any program."""
    launcher: Launcher = Launcher.TORCHRUN
    master_port: int = 0
    """0 means 29500."""
    master_addr: str = ""
    """Empty means the first host's name."""
    fill: bool = False
    """Replace names such as `{tp}` in the arguments with the shape's values."""
    trainer_args: bool = False
    """Append the shape's recipe as its framework's own flags."""
    lora_rank: int = 0
    """The rank that `trainer_args` passes on. 0 means the shape's largest."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise InvalidArgument(Reason.INVALID_LAUNCH, problem)

    def _problem(self) -> str | None:
        if self.launcher not in tuple(Launcher):
            return f"launcher must be {' or '.join(Launcher)}, not {self.launcher!r}"
        if isinstance(self.command, str):
            return "command must be a list: the script, then each argument"
        if not self.command or not self.command[0].strip():
            return "command needs a Python script, such as train.py"
        for index, argument in enumerate(self.command):
            if _UNSAFE.search(argument):
                return f"command[{index}] must not contain NUL, CR or LF: {quote(argument)}"
        if not 0 <= self.master_port <= 65_535:
            return f"master_port must be from 1 to 65535, not {self.master_port}"
        if self.master_addr and not is_address(self.master_addr):
            return (
                "master_addr must be a hostname or an IP address, without a port, "
                f"not {quote(self.master_addr)}"
            )
        if self.trainer_args and is_inline_shell(self.command):
            return "trainer_args can't reach a command inside a shell's -c; use fill"
        if self.trainer_args and (program := program_of(self.command)) in _CONFIGURED_BY_FILE:
            return f"trainer_args doesn't know the settings of {program}; use fill"
        return self._program_problem()

    def _program_problem(self) -> str | None:
        first, is_direct = self.command[0], self.launcher == Launcher.DIRECT
        if first == "-m":
            program = self.command[1] if len(self.command) > 1 else ""
            if not _MODULE.fullmatch(program) or program.endswith(".py"):
                return f"command needs a module after -m, such as pkg.train, not {quote(program)}"
            needs_direct = _LAUNCHER_MODULES.fullmatch(program)
        elif first.startswith("-"):
            return f"command must start with a script or -m MODULE, not {quote(first)}"
        elif _ASSIGNMENT.fullmatch(first) and (is_direct or not first.endswith(".py")):
            return f"command starts with the variable {quote(first)}; set it in the environment"
        else:
            program, needs_direct = first, _PROGRAMS.fullmatch(program_of(self.command))
        if needs_direct and not is_direct:
            return (
                f"command must start with a Python script, which {self.launcher} runs once for "
                f"each rank, not {quote(program)}; the launcher DIRECT runs a program of your own "
                "once on each node"
            )
        return None


def program_of(command: Sequence[str]) -> str:
    """The name of its first item, without a folder."""
    return command[0].rpartition("/")[2]


def is_inline_shell(command: Sequence[str]) -> bool:
    """Whether it is like `bash -c '…'`."""
    options = itertools.takewhile(lambda each: not each.endswith(".sh"), command[1:])
    return program_of(command) in _SHELLS and any(map(_SHELL_COMMAND_OPTION.fullmatch, options))


class Rendezvous(NamedTuple):
    """What every node's launcher must know to meet the others."""

    node_count: int
    processes_per_node: int
    master_addr: str
    master_port: int | str
    """Like the address, it may be text that stands for a scheduler's variable."""
    world_info: str
    """The hosts and their slots, as `ResolvedSlots.world_info` encodes them."""
