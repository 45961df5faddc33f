"""Lets a job carry on in a folder of format version 1, if its rows are what they would be now.

That version doubled special tokens, ended no completion, and let templates drop and users forge.
Plain text shows by its ids alone that none of this touched it. Other parts are encoded again from
their input, and compared.
"""

from collections.abc import Collection, Iterable
from functools import partial

import numpy as np
import xxhash
from msgspec.structs import replace

from raytok.chat.masking import ControlTokens
from raytok.core.core import Core
from raytok.data.rows import Rows
from raytok.datasets.backlog import Task
from raytok.datasets.jobs.planner import plan_on
from raytok.datasets.options import JobOptions
from raytok.datasets.output.finished import Finished, Part
from raytok.datasets.output.folder import OutputFolder
from raytok.datasets.output.manifest import FORMAT_VERSION, Manifest, Settled
from raytok.datasets.plan.inputs import expand
from raytok.datasets.plan.shards import Shard
from raytok.datasets.runner import Runner
from raytok.datasets.shard.tasks import ShardContext, encode_batches
from raytok.errors import DatasetError
from raytok.loading.spec import Spec
from raytok.options import option
from raytok.training.forms import may_be_a_chat
from raytok.training.options import IDS_COLUMN
from raytok.training.recipe import Recipe

_NEWER_OPTIONS = ("drop", "sanitize_control_tokens")


def restated(old: Manifest, new: Manifest, spec: Spec) -> Manifest:
    """Without the differences that comparing the ids settles."""
    if old.format_version == FORMAT_VERSION or old.is_packed:
        return old
    tokenizer = old.tokenizer
    if tokenizer.fingerprint == spec.file_fingerprint:
        tokenizer = replace(tokenizer, fingerprint=spec.fingerprint)
    options = old.options | {name: new.options[name] for name in _NEWER_OPTIONS}
    return replace(old, tokenizer=tokenizer, options=options)


def check_older_rows(
    folder: OutputFolder,
    kept: Collection[str],
    recipe: Recipe[JobOptions],
    spec: Spec,
    runner: Runner,
) -> None:
    """Of the shards called `kept`."""
    if not (old := folder.old) or old.format_version == FORMAT_VERSION or not kept:
        return
    finished = Finished(
        folder.store, replace(old, shards=[folder.entries[n]["record"] for n in kept])
    )
    parts = {part.record["name"]: part for part in finished.parts}
    options = recipe.options
    if (
        options.takes_text
        and not options.chat_template
        and old.tokenizer.fingerprint == spec.fingerprint
    ):
        tasks = [Task(n, partial(_is_plain, part=p, recipe=recipe), 0, n) for n, p in parts.items()]
        for index, is_plain in runner.run(tasks):
            if is_plain:
                del parts[tasks[index].name]
    if parts and (name := _first_that_differs(old, parts, recipe, runner)):
        raise DatasetError(
            f"{folder.store} was made by an earlier release, and its {name} would not have the "
            "same ids now, or its input is gone; choose another folder, or encode all the inputs "
            f"again with {option('overwrite', True)}"
        )


def _is_plain(core: Core, part: Part, recipe: Recipe[JobOptions]) -> bool:
    """It has no added token inside a row, no empty row with an EOD, and no chat as JSON."""
    before, after, *_ = recipe.for_text
    added = [token["id"] for token in core.reference.layout["added_tokens"]]
    added = [i for i in added if core.reference.token_text(i) in core.derived(ControlTokens).all]
    for [rows] in part.read([IDS_COLUMN]):
        inner = rows.between(rows.offsets[:-1] + len(before), rows.offsets[1:] - len(after))
        if np.isin(inner.ids, added).any() or (
            recipe.adds_eod and recipe.for_text.doubles(rows).any()
        ):
            return False
        if not recipe.options.is_corpus:
            beginnings = core.decoder.decode_rows(inner.truncate(8, "right"), False)
            if any(map(may_be_a_chat, beginnings.strings)):
                return False
    return True


def _first_that_differs(
    old: Manifest, parts: dict[str, Part], recipe: Recipe[JobOptions], runner: Runner
) -> str | None:
    settled = old.settled or Settled()
    try:
        files = expand(
            [each.name for each in old.inputs[settled.inputs :]], recipe.options.input_format
        )
        plan = plan_on(runner, files, recipe.options, False, settled.shards)
    except DatasetError:
        return min(parts)
    shards = {shard.name: shard for shard in plan.shards}
    if unplanned := parts.keys() - shards.keys():
        return min(unplanned)
    compare = partial(_has_the_same_ids, context=ShardContext.of(recipe, plan))
    tasks = [
        Task(name, partial(compare, shard=shards[name], part=parts[name]), 0, shards[name].chain)
        for name in sorted(parts)
    ]
    return min((tasks[n].name for n, is_same in runner.run(tasks) if not is_same), default=None)


def _has_the_same_ids(core: Core, context: ShardContext, shard: Shard, part: Part) -> bool:
    reader, names = context.reader(core, shard), context.recipe.options.id_columns
    fresh = (
        [rows.take(np.flatnonzero(~checked.nulls)) for rows in encoded.columns]
        for checked, encoded in encode_batches(core, context.recipe, reader, reader)
    )
    try:
        return _digests(fresh, len(names)) == _digests(part.read(names), len(names))
    except DatasetError:  # a row that is bad now
        return False


def _digests(batches: Iterable[list[Rows]], count: int) -> list[bytes]:
    """Of each column's ids and lengths, however they are batched."""
    hashes = [xxhash.xxh3_128() for _ in range(2 * count)]
    for columns in batches:
        arrays = (array for rows in columns for array in (rows.ids, np.diff(rows.offsets)))
        for each, array in zip(hashes, arrays, strict=True):
            each.update(array.data)
    return [each.digest() for each in hashes]
