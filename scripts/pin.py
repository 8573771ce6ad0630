"""Print `constraints.txt`: the installed version of all that trainshape and its tools need."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def closure(root: str) -> set[str]:
    seen: set[tuple[str, str]] = set()
    unvisited = [Requirement(root)]
    while unvisited:
        wanted = unvisited.pop()
        name = canonicalize_name(wanted.name)
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                unvisited += [
                    n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}


if __name__ == "__main__":
    print("# The versions that the tests pass with. `make pin` rewrites this file.")
    for name in sorted(closure("trainshape[dev]") - {"trainshape"}):
        print(f"{name}=={metadata.version(name)}")
