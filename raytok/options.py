"""How options are declared, checked, and named in a message."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from raytok.errors import SettingsError

Wording = Callable[[str, object], str]
"""Of an option's name, and a value to give it: `...` for any, or None just to name it."""


def as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={'...' if value is ... else repr(value)}"


wording: Wording = as_keyword
"""The command line puts in its own, and a job's tasks take it along to their workers."""


def option(name: str, value: object = None) -> str:
    """As the caller would write it: `option("skip_rows", 2)` is `skip_rows=2` or a flag."""
    return wording(name, value)


def declare(
    help: str,
    default: object = MISSING,
    group: str | None = None,
    *,
    choices: Sequence[str] = (),
    metavar: str | None = None,
) -> Any:
    metadata = {"help": help, "group": group, "choices": choices, "metavar": metavar}
    return field(default=default, metadata=metadata)


def listed(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is made by `declare`. It is a keyword in Python, and a flag of a command."""

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        return {each.name: each for each in fields(cls)}

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        if unknown := min(keywords.keys() - cls.declared(), default=None):
            advice = "pass it to Pool" if unknown in ("add_bos", "add_eos") else ""
            raise SettingsError(
                f"no option {unknown!r}; {advice or 'there are ' + ', '.join(cls.declared())}"
            )
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name, each in self.declared().items():
            given = getattr(self, name)
            if is_list := each.default == ():
                words = given.split(",") if isinstance(given, str) else given or ()
                vars(self)[name] = given = tuple(dict.fromkeys(words))
            if choices := each.metadata["choices"]:
                known = (*choices, each.default)
                is_known = all(value in known for value in (given if is_list else [given]))
                self.expect(name, is_known, f"one of {', '.join(choices)}")

    def expect(self, name: str, is_usable: bool, expected: str) -> None:
        if not is_usable:
            raise SettingsError(f"{option(name)} is {getattr(self, name)!r}; expected {expected}")
