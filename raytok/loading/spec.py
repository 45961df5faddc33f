"""Turns a tokenizer's files into one frozen description that can be sent to a worker."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raytok.errors import LoadError, SettingsError
from raytok.loading.added_tokens import only_in_config, with_tokens
from raytok.loading.files import CONFIG_FILE, Files
from raytok.loading.formats import read_definition
from raytok.loading.post_processor import PostProcessor
from raytok.loading.reference import Reference
from raytok.loading.renderers import own_renderer
from raytok.settings import Settings

Override = bool | Literal["config"] | None
AddedTokens = Literal["config", "file"]


@dataclass(frozen=True)
class Spec:
    name: str
    json: str = field(repr=False)
    """`tokenizer.json` as written, or as converted from another format."""
    fingerprint: str
    """A hash of `json`."""
    before: tuple[int, ...]
    """The ids that `add_special_tokens=True` puts before a document."""
    after: tuple[int, ...]
    post_processor: PostProcessor = field(repr=False)
    named_tokens: dict[str, str]
    """`bos_token` and the like, from the config."""
    chat_templates: dict[str, str] = field(repr=False)
    config_adds_bos: bool | None
    model_max_length: int | None
    file_fingerprint: str = ""
    """`fingerprint`, without the tokens that the config adds."""
    overrides: tuple[bool | None, bool | None] = None, None
    """What the caller said about adding BOS and EOS."""
    bos_id: int | None = None
    """As the model's files name it, whether or not it is added."""
    eos_id: int | None = None
    pad_id: int | None = None
    padding_side: Literal["left", "right"] = "right"
    own_renderer: str | None = None
    """What vLLM renders this model's chats with, if that is not the template."""


def load(
    files: Files,
    settings: Settings,
    add_bos: Override = None,
    add_eos: Override = None,
    added_tokens: AddedTokens = "config",
) -> tuple[Spec, Reference]:
    """The spec, and the reference that it was read from."""
    config = files.mapping(CONFIG_FILE)
    text, implied_tokens = read_definition(files, config)
    reference = Reference(text, files.name, settings)
    file_fingerprint = reference.fingerprint
    if added_tokens not in ("config", "file"):
        raise SettingsError(f'added_tokens is {added_tokens!r}; expected "config" or "file"')
    if added_tokens == "config" and (extra := only_in_config(config, reference)):
        reference = Reference(text := with_tokens(text, extra), files.name, settings)
    named_tokens = implied_tokens | (
        _named_tokens(config) or _named_tokens(files.mapping("special_tokens_map.json"))
    )

    def overridden(role: str, override: Override, ids: tuple[int, ...]) -> tuple[int, ...]:
        if override == "config":
            if files.text(CONFIG_FILE) is None:
                raise LoadError(f'{files.name}: add_{role}="config" needs a {CONFIG_FILE}')
            override = config.get(f"add_{role}_token")
        if override is None:
            return ids
        if not isinstance(override, bool):
            raise SettingsError(f'add_{role} is {override!r}; expected True, False or "config"')
        if ids or not override:
            return ids * override
        if (token_id := _special_id(role, files, named_tokens, reference)) is None:
            token = named_tokens.get(key := f"{role}_token")
            cause = f"{token!r} is not in the vocabulary" if token else "none is named"
            raise LoadError(
                f"{files.name}: add_{role} needs a {key}, but {cause}; "
                f'set "{key}" in tokenizer_config.json'
            )
        return (token_id,)

    before, after = reference.frame
    templates = _chat_templates(files, config)
    length = config.get("model_max_length")  # transformers writes 10**30 for "unknown"
    lacks_bos = config.get("bos_token", "") is None  # Qwen's config.json names one all the same
    side = config.get("padding_side") or reference.saved_padding.get("direction")
    spec = Spec(
        name=files.name,
        json=text,
        fingerprint=reference.fingerprint,
        before=overridden("bos", add_bos, before),
        after=overridden("eos", add_eos, after),
        post_processor=reference.post_processor,
        named_tokens=named_tokens,
        chat_templates=templates,
        config_adds_bos=config.get("add_bos_token"),
        model_max_length=length if isinstance(length, int) and length < 1 << 31 else None,
        file_fingerprint=file_fingerprint,
        overrides=(_flag(add_bos), _flag(add_eos)),
        bos_id=None if lacks_bos else _special_id("bos", files, named_tokens, reference),
        eos_id=_special_id("eos", files, named_tokens, reference),
        pad_id=_pad_id(files, named_tokens, reference),
        padding_side="left" if side == "left" else "right",
        own_renderer=own_renderer(files, reference, bool(templates)),
    )
    return spec, reference


def _flag(override: Override) -> bool | None:
    return override if isinstance(override, bool) else None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | (extra if isinstance(extra, dict) else {})
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in entries.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _chat_templates(files: Files, config: dict[str, Any]) -> dict[str, str]:
    """Template files take the place of those in the config, as in transformers."""
    if (default := files.text("chat_template.jinja")) is not None:
        folder = "additional_chat_templates"
        names = sorted(name for name in files.list_folder(folder) if name.endswith(".jinja"))
        others = {name.removesuffix(".jinja"): files.text(f"{folder}/{name}") for name in names}
        return {"default": default} | {name: text for name, text in others.items() if text}
    match config.get("chat_template") or files.mapping("chat_template.json").get("chat_template"):
        case str(template):
            return {"default": template}
        case list(entries) if all(isinstance(e, dict) and "template" in e for e in entries):
            return {entry.get("name", "default"): entry["template"] for entry in entries}
    return {}


def _pad_id(files: Files, named: dict[str, str], reference: Reference) -> int | None:
    """The configs of BERT, RoBERTa and T5 name none, because transformers' classes do."""
    added = reference.layout["added_tokens"]
    usual = (t["id"] for t in added if t["special"] and t["content"] in ("[PAD]", "<pad>"))
    found = _special_id("pad", files, named, reference)
    return reference.saved_padding.get("pad_id", next(usual, None)) if found is None else found


def _special_id(role: str, files: Files, named: dict[str, str], reference: Reference) -> int | None:
    if token := named.get(f"{role}_token"):
        return reference.token_id(token)
    found = files.mapping("config.json").get(f"{role}_token_id")
    return found if isinstance(found, int) and 0 <= found < reference.id_limit else None
