"""Makes flags of declared options."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from functools import wraps
from typing import Annotated, Any

from typer import Option

from raytok.errors import SettingsError
from raytok.options import Options, as_flag

Command = Callable[..., None]

_READ_FROM_TEXT = ("shard_bytes", "weights", "tokens")


def with_flags(kind: type[Options], only: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command's `options` become a flag each: all, or `only` those of some groups and names."""
    declared = {
        name: field
        for name, field in kind.declared().items()
        if not only or name in only or field.metadata["group"] in only
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            chosen = {name: given.pop(name) for name in declared}
            chosen = {name: _joined(declared[name], value) for name, value in chosen.items()}
            command(options=kind(**chosen), **given)

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for each in (map(_parameter, declared.values()) if own.name == "options" else [own])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _joined(field: Field[Any], value: Any) -> Any:
    """A flag that names a column is collected too, or a second one would replace the first."""
    if not isinstance(value, list):
        return value
    if len(value) > 1 and field.default != ():
        raise SettingsError(
            f"{as_flag(field.name)} is given {len(value)} times, and takes one column; "
            "--text-template joins several"
        )
    return ",".join(value)


def _parameter(field: Field[Any]) -> inspect.Parameter:
    is_text = isinstance(field.default, str) or field.name in _READ_FROM_TEXT
    kind: Any = str if is_text else field.type
    default = inspect.Parameter.empty if field.default is MISSING else field.default
    if default == () or field.name.endswith("column"):
        kind, default = list[str] | None, [default] if default else None
    flag = Option(
        *[as_flag(field.name)] * (default is False),  # so it gets no --no- twin
        help=field.metadata["help"],
        metavar=field.metadata["metavar"],
        rich_help_panel=field.metadata["group"],
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, flag],
    )
