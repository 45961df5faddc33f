"""Everything about a file job, or about packing, that decides what it writes."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from raytok.errors import SettingsError
from raytok.settings import MIB, parse_size

IDS_COLUMN = "input_ids"
LABELS_COLUMN = "labels"
LENGTHS_COLUMN = "seq_lengths"
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")

IGNORED = -100
"""The label of a token that is not learned."""

INPUT_FORMATS = ("parquet", "arrow", "jsonl", "csv", "tsv", "text")
TABLE_FORMATS = ("parquet", "arrow")
OUTPUT_FORMATS = (*TABLE_FORMATS, "megatron", "nanotron")

MAX_ROW_LENGTH = 1 << 22

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t"}


class JobKeywords(TypedDict, total=False):
    """`JobOptions` as the keywords of `Pool.encode_files`."""

    column: str
    keep: str | Sequence[str]
    format: str
    shard_bytes: int | str
    input_format: str | None
    text_unit: str
    skip_bad_rows: bool
    append_eod: str | None
    add_special_tokens: bool
    split_special_tokens: bool
    max_length: int | None
    labels: str | None
    prompt_column: str | None
    rejected_column: str | None
    text_template: str | None
    chat_template: str | None
    sanitize_control_tokens: bool
    delimiter: str | None
    quoting: str | None
    skip_rows: int
    no_header: bool
    encoding: str | None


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
    labels: str | None = None
    prompt_column: str | None = None
    """With it, `column` holds the completion."""
    rejected_column: str | None = None
    """With it, `column` holds the chosen answer."""
    text_template: str | None = None
    chat_template: str | None = None
    sanitize_control_tokens: bool = False
    delimiter: str | None = None
    quoting: str | None = None
    """None: as minimal, but rows of a TSV file that quotes seem to have joined are refused."""
    skip_rows: int = 0
    no_header: bool = False
    encoding: str | None = None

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
        keep = self.keep.split(",") if isinstance(self.keep, str) else self.keep
        vars(self).update(
            keep=tuple(dict.fromkeys(keep)),
            shard_bytes=checked_size("shard_bytes", self.shard_bytes),
            delimiter=_DELIMITER_NAMES.get(str(self.delimiter).lower(), self.delimiter),
        )
        _check_choices(
            self,
            format=OUTPUT_FORMATS,
            input_format=(*INPUT_FORMATS, None),
            text_unit=("file", "line"),
            labels=("assistant", "last", None),
            quoting=("minimal", "none", None),
        )
        self._check_reading()
        self._check_columns()

    def _check_reading(self) -> None:
        if type(self.skip_rows) is not int or self.skip_rows < 0:
            raise SettingsError(f"skip_rows is {self.skip_rows!r}; expected 0 or more")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise SettingsError(f"delimiter is {self.delimiter!r}; expected one character, or tab")
        try:
            codecs.getincrementaldecoder(name := self.encoding or "utf-8")
            "".encode(name)  # refuses codecs that are not for text, such as zip
        except LookupError:
            raise SettingsError(
                f"encoding is {self.encoding!r}; expected a name such as cp1252 or shift_jis"
            ) from None

    def _check_columns(self) -> None:
        if self.labels and self.rejected_column:
            raise SettingsError("a preference pair has no labels; drop --labels")
        if self.text_template is not None and (self.rejected_column or self.column != "text"):
            raise SettingsError(
                "--text-template makes the text, so it takes no --column or --rejected-column"
            )
        if self.format not in TABLE_FORMATS and (self.keep or len(self.id_columns) > 1):
            raise SettingsError(
                f"{self.format.title()} files hold only ids, and no kept columns, labels or pairs; "
                "choose another format"
            )
        if taken := set(self.id_columns) & set(self.keep):
            raise SettingsError(f'"{min(taken)}" cannot be kept: the new ids take that name')

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.prompt_column) and not self.rejected_column

    @property
    def id_columns(self) -> tuple[str, ...]:
        if self.rejected_column:
            return PAIR_COLUMNS
        return (IDS_COLUMN, LABELS_COLUMN) if self.has_labels else (IDS_COLUMN,)

    @property
    def takes_text(self) -> bool:
        """Whether a column of text is encoded as it stands, with no look at each row."""
        return len(self.id_columns) == 1 and self.text_template is None


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    length: int
    strategy: str = "concat"
    overlong: str = "split"
    shuffle: int | None = None
    """The seed."""
    validation: float = 0
    format: str = "parquet"

    def __post_init__(self) -> None:
        _check_choices(
            self,
            strategy=("concat", "best-fit"),
            overlong=("split", "truncate", "drop"),
            format=OUTPUT_FORMATS,
        )
        if type(self.length) is not int or not 1 <= self.length <= MAX_ROW_LENGTH:
            raise SettingsError(f"length is {self.length!r}; expected 1 to {MAX_ROW_LENGTH:,}")
        if self.shuffle is not None and type(self.shuffle) is not int:
            raise SettingsError(f"shuffle is {self.shuffle!r}; expected a whole number, the seed")
        if not isinstance(self.validation, int | float) or not 0 <= self.validation < 1:
            raise SettingsError(f"validation is {self.validation!r}; expected a share, as 0.01")
        if self.format == "nanotron" and self.strategy == "best-fit":
            raise SettingsError("Nanotron files have no rows; use concat, or another format")


def checked_size(name: str, given: int | str) -> int:
    try:
        if (size := parse_size(given)) > 0:
            return size
    except ValueError:
        pass
    raise SettingsError(f"{name} is {given!r}; expected 1 or more, or a size such as 1GB")


def _check_choices(options: object, **choices: Sequence[str | None]) -> None:
    for name, allowed in choices.items():
        if (value := getattr(options, name)) not in allowed:
            raise SettingsError(
                f"{name} is {value!r}; expected one of {', '.join(filter(None, allowed))}"
            )
