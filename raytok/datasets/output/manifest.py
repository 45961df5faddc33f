"""`_manifest.json`: what an output folder holds, and what it was made from."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from raytok.datasets.options import JobOptions, PackOptions
from raytok.datasets.output.store import Store
from raytok.errors import DatasetError
from raytok.settings import MIB

FORMAT_VERSION = 2
"""Version 1 has the same form. Its rows were made by other rules: see `jobs/upgrade.py`."""
MANIFEST = "_manifest.json"
OTHER_INPUTS = "other inputs"

DROPPED_COUNTS = ("dropped_calls", "dropped_reasoning", "dropped_messages")
FILTERED_COUNTS = ("too_short", "too_long")
COUNTS = (
    *("documents", "tokens", "bytes", "nulls", "rejected", "surrogates", "literal_eods"),
    *("truncated", "learned", "unlearned", "chats", *DROPPED_COUNTS, *FILTERED_COUNTS),
)
"""A shard's. One that its record lacks is 0."""


class TokenizerInfo(Struct, omit_defaults=True):
    name: str
    fingerprint: str
    chat_fingerprint: str
    vocabulary_size: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    overrides: tuple[bool | None, bool | None] | None = None


class Input(Struct, omit_defaults=True):
    """A file, or a folder that was packed."""

    name: str
    size: int | None = None
    modified_ns: int | None = None
    shards: str | None = None
    sample: str | None = None
    revision: str | None = None
    content: str | None = None


class Settled(Struct):
    """How many of each are from before the last append."""

    inputs: int = 0
    shards: int = 0


class Manifest(Struct, kw_only=True):
    format_version: int
    tokenizer: TokenizerInfo
    options: dict[str, Any]
    inputs: list[Input]
    settled: Settled | None = None
    reads_once: bool = False
    """If not, the job was planned by reading its remote inputs through."""
    streams: bool = False
    """If not, it was planned by reading its compressed and CSV files through."""
    plan: str
    losses: dict[str, int] | None = None
    mix: list[dict[str, Any]] | None = None
    complete: bool
    shards: list[dict[str, Any]]
    """They stay as they were written, because a packed folder holds their digest."""

    def __post_init__(self) -> None:
        convert(self.options, _Options), convert(self.shards, list[_Shard])

    @property
    def is_packed(self) -> bool:
        return "length" in self.options


class _Options(Struct):
    format: str


class _File(Struct):
    name: str
    size: int


class _Shard(Struct):
    name: str
    files: list[_File]
    documents: int
    tokens: int
    bytes: int
    nulls: int
    rejected: int


class _Version(Struct):
    format_version: int


def new_manifest(tokenizer: TokenizerInfo, options: dict[str, Any], **others: Any) -> Manifest:
    return Manifest(
        format_version=FORMAT_VERSION, tokenizer=tokenizer, options=as_stored(options), plan="",
        complete=False, shards=[], **others,
    )  # fmt: skip


def as_stored(value: Any) -> Any:
    """As it will read back."""
    return json.loads(json.dumps(value))


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def checksum(file: pa.NativeFile) -> str:
    found = xxhash.xxh3_128()
    while block := file.read(MIB):
        found.update(block)
    return found.hexdigest()


def is_whole(store: Store, file: dict[str, Any]) -> bool:
    """`file` is from a shard's record."""
    try:
        with store.open(file["name"]) as opened:
            return checksum(opened) == file.get("xxh3_128")
    except OSError:
        store.check_access(file["name"])
        return False


def is_there(store: Store, sizes: dict[str, int | None], file: dict[str, Any]) -> bool:
    """In a bucket it goes by size, since checking more would download every part."""
    return sizes.get(file["name"]) == file["size"] and (store.is_remote or is_whole(store, file))


def describe_file(path: Path, known: str = "") -> dict[str, Any]:
    """`known` is its checksum, if that was taken while it was written."""
    with path.open("rb", buffering=0) as file:
        return {"name": path.name, "size": path.stat().st_size, "xxh3_128": known or checksum(file)}


def add_up(records: Iterable[dict[str, Any]], names: Iterable[str] = COUNTS) -> dict[str, Any]:
    records = list(records)
    return {name: sum(record.get(name, 0) for record in records) for name in names}


def read_manifest(folder: Store) -> Manifest | None:
    path = f"{folder}/{MANIFEST}"
    try:
        content = folder.read(MANIFEST)
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if content is None:
        return None
    try:
        stored = json.loads(content)  # msgspec refuses the name of a file that is not UTF-8
        if (version := convert(stored, _Version).format_version) in (1, FORMAT_VERSION):
            return convert(stored, Manifest)
    except ValueError as error:
        raise DatasetError(
            f"{path} is damaged or is not raytok's ({error}); choose another folder or empty it"
        ) from None
    raise DatasetError(
        f"{path} has format version {version}, and this raytok reads up to {FORMAT_VERSION}; "
        "upgrade it"
    )


def write_manifest(folder: Store, manifest: Manifest) -> None:
    stored = {key: value for key, value in to_builtins(manifest).items() if value is not None}
    folder.write(MANIFEST, [json.dumps(stored, indent=1).encode(), b"\n"])


def first_difference(old: Manifest, new: Manifest) -> str | None:
    """What keeps a job described by `new` from carrying on where `old` stopped."""
    if old.tokenizer.fingerprint != new.tokenizer.fingerprint:
        return f"another tokenizer ({old.tokenizer.name})"
    if old.is_packed != new.is_packed:
        return f"raytok {'pack' if old.is_packed else 'encode'}"
    defaults = PackOptions(length=1) if new.is_packed else JobOptions()
    earlier = as_stored(asdict(defaults)) | old.options  # it may be older than an option
    for name, value in new.options.items():
        # Shards that were finished without skipping had no bad row, so they stand.
        begins_to_skip = name == "skip_bad_rows" and value
        if earlier.get(name) != value and not begins_to_skip:
            return f"{name}={earlier.get(name)!r:.60}, not {value!r:.60}"
    for name in ("before", "after", "chat_fingerprint"):
        if getattr(old.tokenizer, name) != getattr(new.tokenizer, name):
            what = (
                "chat template" if name == "chat_fingerprint" else f"BOS or EOS ids {name} the text"
            )
            return f"other tokenizer settings: the {what}"
    if old.tokenizer.overrides not in (None, new.tokenizer.overrides):
        return "other tokenizer settings: add_bos or add_eos"
    old_inputs, new_inputs = (
        {file.name: replace(file, sample=None, revision=None) for file in each.inputs}
        for each in (old, new)
    )
    for name in filter(new_inputs.__contains__, old_inputs):
        if old_inputs[name] != new_inputs[name]:
            return f"the input {name} before it changed"
    if added := [name for name in new_inputs if name not in old_inputs]:
        return f"{OTHER_INPUTS}, without {added[0]}"
    if missing := [name for name in old_inputs if name not in new_inputs]:
        return f"the input {missing[0]} as well"
    return "the same inputs in another order" if [*old_inputs] != [*new_inputs] else None
