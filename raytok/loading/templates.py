"""Finds the text of chat templates: a model's own, or one that the caller gives."""

import os
from pathlib import Path
from typing import Any

from raytok.errors import SettingsError
from raytok.loading.files import Files, Source
from raytok.options import option


def own_templates(files: Files, config: dict[str, Any]) -> dict[str, str]:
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


def template_text(given: Source, own: dict[str, str]) -> str:
    """`given` is the name of one of the model's `own` templates, a file, or a template's text."""
    if not isinstance(given, str | os.PathLike):
        raise SettingsError(f"{option('chat_template')} is {given!r:.40}; expected text or a path")
    text = os.fspath(given)
    if text in own:
        return own[text]
    if os.path.isfile(text) or "{" not in text:
        try:
            text = Path(text).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"cannot read the {option('chat_template')}: {error}") from None
    if "{" not in text:
        raise SettingsError(f"the file of {option('chat_template')} holds no Jinja template")
    return text
