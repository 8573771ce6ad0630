"""The flags that a recipe adds to a command."""

from collections.abc import Sequence

from trainshape.launch.flags import Flags


class Arguments:
    def __init__(self, command: Sequence[str]) -> None:
        self.flags = Flags(command)
        self.added: list[str] = []
        self.left_out: list[str] = []
        """What the shape states and no flag carries, as `name=value`."""

    def add(self, flag: str, *value: object, unless: Sequence[str] = ()) -> bool:
        """Add it, unless the command has it or one of `unless`. Returns whether it was added.

        The command's own flag was checked against the shape, and a later one would overrule it.
        """
        name = flag.removeprefix("--").replace("-", "_")
        if self.flags.given(name, f"no_{name}", *unless):
            return False
        self.added += [flag, *map(str, value)]
        return True

    def leave_out(self, **stated: object) -> None:
        """Those that are false or 0 ask for nothing."""
        self.left_out += [
            name if value is True else f"{name}={value}" for name, value in stated.items() if value
        ]
