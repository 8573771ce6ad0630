"""A module for each member of `Launcher`, named after it. Every kind of plan can use them all."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Protocol

from trainshape.launch.script import Rendezvous
from trainshape.v1.enums import Launcher


class LauncherModule(Protocol):
    ADVICE_WHEN_TOO_LARGE: str

    def argv(self, rendezvous: Rendezvous, node_rank: str) -> list[str]:
        """The launcher and its options. The rank is text, so it can be a scheduler's variable."""

    def environment(self, rendezvous: Rendezvous, node_rank: str) -> dict[str, str]:
        """The variables that it needs."""

    def run(self, command: Sequence[str]) -> list[str]:
        """What follows `argv`, to run a script or `-m MODULE` with its arguments unchanged."""


LAUNCHERS: Mapping[Launcher, LauncherModule] = {
    launcher: importlib.import_module(f"{__name__}.{launcher.lower()}") for launcher in Launcher
}
