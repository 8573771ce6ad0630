"""Making the stored catalog agree with a file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from trainshape.catalog.transaction import Outcome, WriteOptions, transaction
from trainshape.domain import names
from trainshape.domain.accelerators import Accelerator, AcceleratorDirectory, spelling_key
from trainshape.domain.catalogs import Catalog, CatalogShape, check_catalog
from trainshape.domain.changes import Action, Change, differences
from trainshape.domain.errors import quote, refuse
from trainshape.domain.lifecycle import Shape
from trainshape.domain.models import Model
from trainshape.domain.snapshots import digest_of, snapshot_violations
from trainshape.domain.versions import State
from trainshape.store.database import Session

_Entry = TypeVar("_Entry", Accelerator, Model)


def apply_catalog(
    session: Session, options: WriteOptions, catalog: Catalog, prune: bool
) -> Outcome:
    with transaction(session, options) as write:
        known = write.reader.reference()
        catalog, reference, violations = check_catalog(catalog, known)
        refuse(violations)
        accelerators, accelerator_changes = _upserts(
            "accelerators", catalog.accelerators, known.accelerators.by_type
        )
        models, model_changes = _upserts("models", catalog.models, known.models)
        warnings = list(
            _spelling_warnings(accelerators, known.accelerators, reference.accelerators)
        )

        listed = [entry.name for entry in catalog.shapes]
        accounts = {names.account_of(name) for name in listed} if prune else set()
        left_out = sorted(set(write.writer.live_shapes_in(accounts)).difference(listed))
        corrected = {model.base_model: model for model in models}
        shapes = write.writer.load_shapes([*listed, *left_out, *write.writer.shapes_of(corrected)])

        for name in left_out:
            shapes[name].prune()
        for entry in catalog.shapes:
            model = reference.models.get(entry.snapshot.base_model)
            warnings += _apply_shape(shapes[entry.name], entry, model)
        for shape in shapes.values():
            warnings += _follow_models(shape, corrected)
        outcome = write.finish(
            shapes.values(), accelerators, models, accelerator_changes + model_changes
        )
        return outcome._replace(warnings=warnings)


def _upserts(
    collection: str, entries: Sequence[_Entry], known: Mapping[str, _Entry]
) -> tuple[list[_Entry], list[Change]]:
    """The entries that are new or differ, and a change for each."""
    changed = [entry for entry in entries if known.get(entry[0]) != entry]
    return changed, [
        Change(Action.UPDATED, f"{collection}/{entry[0]}", differences(known[entry[0]], entry))
        if entry[0] in known
        else Change(Action.CREATED, f"{collection}/{entry[0]}")
        for entry in changed
    ]


def _apply_shape(shape: Shape, entry: CatalogShape, model: Model | None) -> list[str]:
    """Returns warnings."""
    version = shape.add(entry.snapshot, digest_of(entry.snapshot), model)
    if entry.public is not None:
        shape.set_public(entry.public)
    if version.pruned:
        shape.undo_prune()
    elif version.state is State.REVOKED:
        return [
            f"{version.name} was revoked ({quote(version.revoke_reason)}) and stays revoked; "
            "validate it with reinstate to bring it back"
        ]
    if entry.evidence:
        shape.validate(version.number, entry.evidence, reinstate=False)
    return []


def _follow_models(shape: Shape, corrected: Mapping[str, Model]) -> Iterator[str]:
    """Give the shape its models' new facts. Yields warnings."""
    for name in {version.snapshot.base_model for version in shape.stored} & corrected.keys():
        shape.follow_model(corrected[name])
    # Older versions too: a pin selects them, and a revocation falls back on them.
    for version in shape.versions[: len(shape.stored)]:
        model = corrected.get(version.snapshot.base_model)
        if model and version.state is not State.REVOKED:
            for violation in snapshot_violations(version.snapshot, model, "snapshot"):
                yield f"{version.name} is still in use, but tp {violation.description}; revoke it"


def _spelling_warnings(
    changed: Sequence[Accelerator], before: AcceleratorDirectory, after: AcceleratorDirectory
) -> Iterator[str]:
    """Demand can't show whom these hurt: it holds types, not their spellings."""
    for accelerator in changed:
        name = accelerator.accelerator_type
        for alias in before.by_type.get(name, accelerator).aliases:
            if not (types := after.types_spelled(alias)):
                yield f"{quote(alias)} is no longer a spelling of {name}, and will be refused"
            elif name not in types:
                yield f"{quote(alias)} meant {name}, and will mean {' or '.join(sorted(types))}"
        for alias in accelerator.aliases:
            if len(after.types_spelled(alias)) > 1 or spelling_key(alias) in after.ambiguous:
                yield f"{quote(alias)}, listed by {name}, is ambiguous and will be refused"
