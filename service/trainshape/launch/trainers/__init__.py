"""A shape's recipe as its framework's own flags. Each framework has a module."""

from collections.abc import Sequence

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.domain.snapshots import Snapshot
from trainshape.launch.script import Script
from trainshape.launch.trainers import megatron, transformers
from trainshape.launch.trainers.arguments import Arguments

_FRAMEWORKS = {"megatron": megatron.add_recipe, "transformers": transformers.add_recipe}


def trainer_args(
    version_name: str, snapshot: Snapshot, script: Script, command: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The flags to append to `command`, and a warning if they leave part of the shape out."""
    framework = snapshot.recipe.framework.lower()
    if framework not in _FRAMEWORKS:
        has = f"is for {quote(framework)}" if framework else "states no framework"
        raise InvalidArgument(
            Reason.INVALID_LAUNCH,
            f"trainer_args knows the flags of {' and '.join(_FRAMEWORKS)}, and {version_name} "
            f"{has}; write the flags yourself, with fill",
        )
    arguments = Arguments(command)
    _FRAMEWORKS[framework](arguments, snapshot, script)
    if not arguments.left_out:
        return arguments.added, []
    return arguments.added, [
        f"RECIPE_NOT_PASSED: trainer_args has no flag for {', '.join(arguments.left_out)}; "
        "your script or its config must see to that"
    ]
