"""How options are declared, checked, and named in a message."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from raytok.errors import SettingsError, both_spellings


def option(name: str, value: object = None) -> str:
    """Names an option in an error's message, with a value, or with `...` for any value.

    `option("skip_rows", 2)` is shown as `skip_rows=2` in Python, and `--skip-rows 2` by a command.
    """
    keyword = name if value is None else f"{name}={'...' if value is ... else repr(value)}"
    return both_spellings(keyword, as_flag(name, value))


def as_flag(name: str, value: object = None) -> str:
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    if value is None or value is ... or isinstance(value, bool):
        return flag
    return f"{flag} {','.join(value) if isinstance(value, list) else value}"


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
        unknown = min(keywords.keys() - cls.declared(), default=None)
        if unknown:
            is_for_a_pool = unknown in ("add_bos", "add_eos") or unknown.endswith("_workers")
            advice = (
                "pass it to Pool" if is_for_a_pool else f"there are {', '.join(cls.declared())}"
            )
            raise SettingsError(f"no option {unknown!r}; {advice}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name, each in self.declared().items():
            given = getattr(self, name)
            is_list = each.default == ()
            if is_list:
                words = given.split(",") if isinstance(given, str) else given or ()
                vars(self)[name] = given = tuple(dict.fromkeys(words))
            if choices := each.metadata["choices"]:
                known = (*choices, each.default)
                is_known = all(value in known for value in (given if is_list else [given]))
                self.expect(name, is_known, f"one of {', '.join(choices)}")

    def expect(self, name: str, is_usable: bool, expected: str) -> None:
        if not is_usable:
            raise SettingsError(f"{option(name)} is {getattr(self, name)!r}; expected {expected}")
