"""What a launcher is given: the user's script, and where the nodes meet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.v1.enums import Launcher

DEFAULT_PORT = 29_500

# The launcher starts Python itself, and would look for a script of this name.
_NOT_A_SCRIPT = re.compile(r"-.*|python[0-9.]*|torchrun|deepspeed")
_UNSAFE = re.compile(r"[\0\r\n]")


@dataclass(frozen=True)
class Script:
    """What to run, and how. One that could not be launched raises `INVALID_LAUNCH`."""

    command: Sequence[str]
    """A Python script, then its arguments."""
    launcher: Launcher = Launcher.TORCHRUN
    master_port: int = 0
    """0 means 29500."""
    master_addr: str = ""
    """Empty means the first host's name."""
    fill: bool = False
    """Replace names such as `{tp}` in the arguments with the shape's values."""
    trainer_args: bool = False
    """Append the shape's recipe as its framework's own flags."""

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
        if _NOT_A_SCRIPT.fullmatch(self.command[0]):
            return f"command must start with a Python script, not {quote(self.command[0])}"
        for index, argument in enumerate(self.command):
            if _UNSAFE.search(argument):
                return f"command[{index}] must not contain NUL, CR or LF: {quote(argument)}"
        if not 0 <= self.master_port <= 65_535:
            return f"master_port must be from 1 to 65535, not {self.master_port}"
        return None


class Rendezvous(NamedTuple):
    """What every node's launcher must know to meet the others."""

    node_count: int
    processes_per_node: int
    master_addr: str
    master_port: int | str
    """Like the address, it may be text that stands for a scheduler's variable."""
    world_info: str
    """The hosts and their slots, as `ResolvedSlots.world_info` encodes them."""
