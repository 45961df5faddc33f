"""The folders that `pack` writes: one for training, and one beside it for any validation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from raytok.datasets.output import resuming
from raytok.datasets.output.folder import OutputFolder
from raytok.datasets.output.manifest import MANIFEST, Manifest, read_manifest
from raytok.datasets.output.store import Store

VALIDATION = "validation"


class Split(NamedTuple):
    folder: OutputFolder
    is_resumed: bool


def stores_of(output: Store, has_validation: bool) -> list[Store]:
    return [output, output.sibling(f"-{VALIDATION}")] if has_validation else [output]


@contextmanager
def locked_splits(stores: list[Store], job: Manifest, overwrite: bool) -> Iterator[list[Split]]:
    with ExitStack() as locks:
        folders = [locks.enter_context(OutputFolder.locked(store)) for store in stores]
        yield [Split(each, not overwrite and resuming.resumes(each, job)) for each in folders]


def begin(splits: list[Split], job: Manifest, plan_digest: str) -> None:
    """Clears away whatever is not this job's own, once it is sure that no folder refuses."""
    fresh = []
    for folder, is_resumed in splits:
        has_this_plan = folder.old and folder.old.plan == plan_digest
        if is_resumed and not has_this_plan:
            resuming.refuse_to_lose_rows(folder, job, resuming.OTHER_PLAN)
        if not (is_resumed and has_this_plan):
            fresh.append(folder)
    if splits[0].folder in fresh:
        _remove_earlier_validation(splits[0].folder, is_written_again=len(splits) > 1)
    for folder in fresh:
        folder.clear()
    for folder, _ in splits:
        folder.begin(replace(job, plan=plan_digest))


def _remove_earlier_validation(training: OutputFolder, is_written_again: bool) -> None:
    """Its documents may be in the training split from now on."""
    if not (training.old and training.old.options.get(VALIDATION)):
        return
    if training.old.format_version == 1:
        store = training.store / VALIDATION
    elif is_written_again:
        return
    else:
        store = training.store.sibling(f"-{VALIDATION}")
    old = read_manifest(store)
    if old and old.options.get(VALIDATION):
        with OutputFolder.locked(store) as folder:
            folder.clear()
            store.remove(MANIFEST)
