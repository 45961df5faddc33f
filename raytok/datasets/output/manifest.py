"""`_manifest.json`: what an output folder holds, and what it was made from."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from raytok.datasets.options import JobOptions
from raytok.datasets.output.store import Store
from raytok.errors import DatasetError
from raytok.settings import MIB

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"

_FIRST_COUNTS = ("documents", "tokens", "bytes", "nulls", "rejected", "surrogates", "literal_eods")
COUNTS = (*_FIRST_COUNTS, "truncated", "learned", "unlearned", "dropped_calls")
"""A shard's. One that its record lacks is 0."""

Manifest = dict[str, Any]

_FORM = {
    "complete": bool,
    "plan": str,
    "tokenizer": {
        **dict.fromkeys(("name", "fingerprint", "chat_fingerprint"), str),
        "vocabulary_size": int,
        "before": [int],
        "after": [int],
    },
    "options": {"format": str},
    "inputs": [{"name": str}],
    "shards": [
        {"name": str, "files": [{"name": str, "size": int}], **dict.fromkeys(_FIRST_COUNTS, int)}
    ],
}
"""What is read from a manifest."""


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


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb", buffering=0) as file:
        return {"name": path.name, "size": path.stat().st_size, "xxh3_128": checksum(file)}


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
        manifest: Manifest = json.loads(content)
        _check_form(manifest, {"format_version": int}, "the manifest")
        if (version := manifest["format_version"]) == FORMAT_VERSION:
            _check_form(manifest, _FORM, "the manifest")
    except ValueError as error:
        raise DatasetError(
            f"{path} is damaged or is not raytok's ({error}); choose another folder or empty it"
        ) from None
    if version != FORMAT_VERSION:
        raise DatasetError(
            f"{path} has format version {version}, and this raytok reads {FORMAT_VERSION}; "
            "upgrade it"
        )
    return manifest


def _check_form(value: Any, form: Any, name: str) -> None:
    kind: Any = form if isinstance(form, type) else type(form)
    if not isinstance(value, kind):
        raise ValueError(f"{name} is {value!r:.40}")
    if isinstance(form, list):
        for item in value:
            _check_form(item, form[0], f"an item of {name}")
    if isinstance(form, dict):
        for key, inner in form.items():
            if key not in value:
                raise ValueError(f'{name} has no "{key}"')
            _check_form(value[key], inner, f'"{key}"')


def write_manifest(folder: Store, manifest: Manifest) -> None:
    folder.write(MANIFEST, [json.dumps(manifest, indent=1).encode(), b"\n"])


def is_packed(manifest: Manifest) -> bool:
    return "length" in manifest["options"]


def first_difference(old: Manifest, new: Manifest) -> str | None:
    """What keeps a job described by `new` from carrying on where `old` stopped."""
    if old["tokenizer"]["fingerprint"] != new["tokenizer"]["fingerprint"]:
        return f"another tokenizer ({old['tokenizer']['name']})"
    if is_packed(old) != is_packed(new):
        return f"raytok {'pack' if is_packed(old) else 'encode'}"
    earlier = as_stored(asdict(JobOptions())) | old["options"]  # it may be older than an option
    for name, value in new["options"].items():
        # Shards that were finished without skipping had no bad row, so they stand.
        begins_to_skip = name == "skip_bad_rows" and value
        if earlier.get(name) != value and not begins_to_skip:
            return f"{name}={earlier.get(name)!r:.60}, not {value!r:.60}"
    for name in ("before", "after", "chat_fingerprint"):
        if old["tokenizer"][name] != new["tokenizer"][name]:
            what = (
                "chat template" if name == "chat_fingerprint" else f"BOS or EOS ids {name} the text"
            )
            return f"other tokenizer settings: the {what}"
    if (flags := old["tokenizer"].get("overrides")) and flags != new["tokenizer"].get("overrides"):
        return "other tokenizer settings: add_bos or add_eos"
    old_inputs, new_inputs = ({file["name"]: file for file in m["inputs"]} for m in (old, new))
    for name in old_inputs | new_inputs:
        if name not in new_inputs:
            return f"the input {name} as well"
        if name not in old_inputs:
            return f"other inputs, without {name}"
        if old_inputs[name] != new_inputs[name]:
            return f"the input {name} before it changed"
    return "the same inputs in another order" if old["inputs"] != new["inputs"] else None
