"""Everything about a file job that decides what it writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from raytok.errors import SettingsError
from raytok.settings import MIB

IDS_COLUMN = "input_ids"

INPUT_FORMATS = ("parquet", "arrow", "jsonl", "csv", "tsv", "text")
OUTPUT_FORMATS = ("parquet", "arrow", "megatron")


class JobKeywords(TypedDict, total=False):
    """`JobOptions` as the keywords of `Pool.encode_files`."""

    column: str
    keep: str | Sequence[str]
    format: str
    shard_bytes: int
    input_format: str | None
    text_unit: str
    skip_bad_rows: bool
    append_eod: str | None
    add_special_tokens: bool
    split_special_tokens: bool
    max_length: int | None


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    column: str = "text"
    keep: tuple[str, ...] = ()
    format: str = "parquet"
    shard_bytes: int = 32 * MIB
    input_format: str | None = None
    """None: by each file's extension."""
    text_unit: str = "file"
    skip_bad_rows: bool = False
    append_eod: str | None = None
    add_special_tokens: bool = True
    split_special_tokens: bool = False
    max_length: int | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := keywords.keys() - known:
            advice = "pass it to Pool" if min(unknown) in ("add_bos", "add_eos") else ""
            raise SettingsError(
                f"no option {min(unknown)!r}; {advice or 'there are ' + ', '.join(known)}"
            )
        return cls(**keywords)

    def __post_init__(self) -> None:
        keep = [self.keep] if isinstance(self.keep, str) else self.keep
        object.__setattr__(self, "keep", tuple(dict.fromkeys(keep)))
        choices = {
            "format": OUTPUT_FORMATS,
            "input_format": (*INPUT_FORMATS, None),
            "text_unit": ("file", "line"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise SettingsError(
                    f"{name} is {value!r}; expected one of {', '.join(filter(None, allowed))}"
                )
        if not isinstance(self.shard_bytes, int) or self.shard_bytes < 1:
            raise SettingsError(f"shard_bytes is {self.shard_bytes!r}; expected 1 or more")
        if self.keep and self.format == "megatron":
            raise SettingsError(
                "Megatron files hold only ids; drop --keep or choose another format"
            )
        if IDS_COLUMN in self.keep:
            raise SettingsError(f'"{IDS_COLUMN}" cannot be kept: the new ids take that name')
