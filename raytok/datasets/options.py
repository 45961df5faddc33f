"""Everything about a file job that decides what it writes."""

from dataclasses import dataclass

from raytok.errors import SettingsError
from raytok.settings import MIB

IDS_COLUMN = "input_ids"

INPUT_FORMATS = ("parquet", "arrow", "jsonl", "csv", "tsv", "text")
OUTPUT_FORMATS = ("parquet", "arrow", "megatron")


@dataclass(frozen=True, kw_only=True)
class Recipe:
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
