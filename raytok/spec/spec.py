"""Turns a tokenizer's files into one frozen description that can be sent to a worker."""

from dataclasses import dataclass, field
from typing import Any, Literal

import xxhash

from raytok.errors import LoadError, SettingsError
from raytok.spec.files import TOKENIZER_FILE, Files
from raytok.spec.reference import Reference

Override = bool | Literal["config"] | None


@dataclass(frozen=True)
class Spec:
    name: str
    json: str = field(repr=False)
    """`tokenizer.json` as written."""
    fingerprint: str
    """A hash of `json`."""
    before: tuple[int, ...]
    """The ids that `add_special_tokens=True` puts before a document."""
    after: tuple[int, ...]


def load(
    files: Files, add_bos: Override = None, add_eos: Override = None
) -> tuple[Spec, Reference]:
    """The spec, and the reference that had to be built to check it."""
    text = files.text(TOKENIZER_FILE)
    if text is None:
        raise LoadError(
            f"{files.name} has no {TOKENIZER_FILE}; transformers writes one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)"
        )
    reference = Reference(text, files.name)
    config = files.mapping("tokenizer_config.json")

    def overridden(role: str, override: Override, ids: tuple[int, ...]) -> tuple[int, ...]:
        if override == "config":
            override = config.get(f"add_{role}_token")
        if override is None:
            return ids
        if not isinstance(override, bool):
            raise SettingsError(f'add_{role} is {override!r}; expected True, False or "config"')
        return (ids or (_special_id(role, files, config, reference),)) if override else ()

    before, after = reference.frame()
    spec = Spec(
        name=files.name,
        json=text,
        fingerprint=xxhash.xxh3_128_hexdigest(text.encode()),
        before=overridden("bos", add_bos, before),
        after=overridden("eos", add_eos, after),
    )
    return spec, reference


def _special_id(role: str, files: Files, config: dict[str, Any], reference: Reference) -> int:
    key = f"{role}_token"
    token = config.get(key) or files.mapping("special_tokens_map.json").get(key)
    if isinstance(token, dict):
        token = token.get("content")
    token_id = reference.token_id(token) if token else files.mapping("config.json").get(f"{key}_id")
    if not isinstance(token_id, int):
        cause = f"{token!r} is not in the vocabulary" if token else "none is named"
        raise LoadError(
            f"{files.name}: add_{role} needs a {key}, but {cause}; "
            f'set "{key}" in tokenizer_config.json'
        )
    return token_id
