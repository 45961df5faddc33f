"""Makes a document or a prompt of several columns."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes

from raytok.chat.jinja.environment import new_environment, with_flat_globals
from raytok.errors import InputError, SettingsError
from raytok.options import option


class _Absent(jinja2.StrictUndefined):
    """A field that a row lacks can be tested for, but not printed."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


@dataclass(frozen=True)
class TextTemplate:
    template: jinja2.Template
    columns: tuple[str, ...]
    name: str
    """Of its option."""

    def render(self, record: dict[str, Any]) -> str:
        try:
            return self.template.render(record)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{option(self.name)} fails on this row: {error}") from None


@lru_cache(16)
def compile_text_template(source: str, name: str) -> TextTemplate:
    environment = new_environment()
    environment.trim_blocks = environment.lstrip_blocks = False
    environment.keep_trailing_newline = True
    environment.undefined, environment.finalize = _Absent, _printed
    try:
        tree = environment.parse(source)
        for literal in tree.find_all(nodes.TemplateData):  # a shell leaves these as they are typed
            literal.data = literal.data.replace("\\n", "\n").replace("\\t", "\t")
        columns = tuple(sorted(jinja2.meta.find_undeclared_variables(tree)))
        template = with_flat_globals(environment.from_string(tree))
    except jinja2.TemplateSyntaxError as error:
        raise SettingsError(f"{option(name)} is broken: {error.message}") from None
    if not columns:
        raise SettingsError(option(name) + " names no column; write one as {{ title }}")
    return TextTemplate(template, columns, name)


def _printed(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else "" if value is None else value
