"""A change as an infrastructure plan: what is added, changed and revoked, and whom it hurts."""

from collections import Counter
from collections.abc import Sequence

from trainshape.display.describe import describe_request
from trainshape.display.output import console, counted
from trainshape.domain.errors import plain
from trainshape.v1 import catalog_pb2 as pb

_MAX_LISTED = 200
_MARKS = {"added": ("+", "green"), "changed": ("~", "yellow"), "revoked": ("-", "red")}


def print_changes(changes: Sequence[pb.Change]) -> None:
    """A line for each version, shape, model or accelerator, with its changed fields below."""
    by_name: dict[str, list[pb.Change]] = {}
    for change in changes:
        by_name.setdefault(change.name, []).append(change)
    screen = console()
    totals: Counter[str] = Counter()
    # What is revoked or changed matters most, and must not be cut off by what is only added.
    entries = sorted(by_name.values(), key=lambda own: _kind(own) == "added")
    for own in entries:
        kind = _kind(own)
        totals[kind] += 1
        if totals[kind] > _MAX_LISTED:
            continue
        mark, style = _MARKS[kind]
        screen.print(plain(f"{mark} {own[0].name}{_story(own)}"), style=style, soft_wrap=True)
        for field in dict.fromkeys(_field(each) for change in own for each in change.fields):
            screen.print(f"    {plain(field)}", soft_wrap=True)
    for kind, total in totals.items():
        if total > _MAX_LISTED:
            print(f"and {total - _MAX_LISTED:,} more {kind}; --json lists all")
    if changes:
        print("\n" + ", ".join(f"{totals[kind]:,} {kind}" for kind in _MARKS) + ".")


def print_impact(impact: pb.Impact) -> None:
    screen = console()
    groups = (
        ("would break", impact.broken, "bold red"),
        ("would move", impact.changed, "yellow"),
        ("would be fixed", impact.fixed, "green"),
    )
    if not any(entries for _, entries, _ in groups):
        print("No recorded request would get another answer.")
    for verb, entries, style in groups:
        if not entries:
            continue
        calls = counted(sum(entry.count for entry in entries), "call")
        screen.print(f"\n{counted(len(entries), 'request')} {verb} ({calls}):", style=style)
        for entry in entries[:_MAX_LISTED]:
            print(plain(f"  {entry.count:,} x {describe_request(entry.request)}"))
            print(f"      now:  {entry.before or 'nothing'}")
            print(f"      then: {entry.after or 'nothing'}")
        if len(entries) > _MAX_LISTED:
            print(f"  and {len(entries) - _MAX_LISTED:,} more; --json lists all")


def _kind(own: Sequence[pb.Change]) -> str:
    if own[-1].action == pb.REVOKED:
        return "revoked"
    is_new = own[0].action == pb.CREATED and not any(change.replaces for change in own)
    return "added" if is_new else "changed"


def _story(own: Sequence[pb.Change]) -> str:
    last = own[-1]
    if last.action in (pb.REVOKED, pb.UPDATED) or not last.name.startswith("accounts/"):
        return ""
    what = "draft" if last.action == pb.CREATED else pb.Action.Name(last.action).lower()
    if last.replaces:
        relation = "beside" if last.action == pb.CREATED else "in place of"
        what += f", {relation} version {last.replaces.rpartition('/')[2]}"
    return f" ({what})"


def _field(field: pb.Change.Field) -> str:
    return f"{field.field}: {field.before or '(unset)'} -> {field.after or '(unset)'}"
