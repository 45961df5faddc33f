"""`_manifest.json`: what an output folder holds, and what it was made from."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from raytok.errors import DatasetError
from raytok.settings import MIB

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"

COUNTS = ("documents", "tokens", "bytes", "nulls", "rejected", "surrogates", "literal_eods")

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
    "shards": [{"name": str, "files": [{"name": str, "size": int}], **dict.fromkeys(COUNTS, int)}],
}
"""What is read from a manifest."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(f"cannot write to {folder}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to. It takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Also frees its page cache, so a long job reuses the same memory and evicts no one's."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def describe_file(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(MIB):
            digest.update(block)
        return {"name": path.name, "size": file.tell(), "xxh3_128": digest.hexdigest()}


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        _check_form(manifest, {"format_version": int}, "the manifest")
        if (version := manifest["format_version"]) == FORMAT_VERSION:
            _check_form(manifest, _FORM, "the manifest")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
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


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with replacing(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(manifest, indent=1) + "\n")


def first_difference(old: Manifest, new: Manifest) -> str | None:
    """What keeps a job described by `new` from carrying on where `old` stopped."""
    if old["tokenizer"]["fingerprint"] != new["tokenizer"]["fingerprint"]:
        return f"another tokenizer ({old['tokenizer']['name']})"
    for name, value in new["options"].items():
        # Shards that were finished without skipping had no bad row, so they stand.
        begins_to_skip = name == "skip_bad_rows" and value
        if (earlier := old["options"].get(name)) != value and not begins_to_skip:
            return f"{name}={earlier!r}, not {value!r}"
    for name in ("before", "after", "chat_fingerprint"):
        if old["tokenizer"][name] != new["tokenizer"][name]:
            what = (
                "chat template" if name == "chat_fingerprint" else f"BOS or EOS ids {name} the text"
            )
            return f"other tokenizer settings: the {what}"
    old_inputs, new_inputs = ({file["name"]: file for file in m["inputs"]} for m in (old, new))
    for name in old_inputs | new_inputs:
        if name not in new_inputs:
            return f"the input {name} as well"
        if name not in old_inputs:
            return f"other inputs, without {name}"
        if old_inputs[name] != new_inputs[name]:
            return f"the input {name} before it changed"
    return "the same inputs in another order" if old["inputs"] != new["inputs"] else None
