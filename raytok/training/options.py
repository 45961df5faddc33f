"""The options that decide what ids a row gets, and the columns that hold them."""

import datetime
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytok.chat.drops import DROPS
from raytok.errors import SettingsError
from raytok.forks import importing
from raytok.options import Options, declare, option

if TYPE_CHECKING:
    from raytok.training.text_template import TextTemplate

IDS_COLUMN = "input_ids"
LABELS_COLUMN = "labels"
TYPES_COLUMN = "token_type_ids"
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
CHAT_COLUMNS = ("tools", "functions", "system", "chat_template_kwargs")
"""They go to the chat template, if a row has them."""
TEXT_COLUMNS = ("text", "content")
"""A corpus may have a document that is a chat in JSON. In these, it stays a document."""

IGNORED = -100
"""The label of a token that is not learned."""

READING, TOKENS, CHATS = "Reading", "Tokens", "Chats and labels"

_PROMPTS, _TEMPLATES = ("prompt_column", "prompt_template"), ("text_template", "prompt_template")
_CHAT_NAMES = ("messages", "conversation", "chat", "dialog")
_OTHER_COLUMNS = ["prompt_column", "rejected_column", "pair_column", "system_column"]


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(Options):
    column: str = declare(
        "The column that holds the text or the messages, as meta.text.", "text", READING
    )
    text_template: str | None = declare(
        "Make the text of several columns, as '{{ title }}\\n{{ body }}'.", None, READING
    )
    pair_column: str | None = declare(
        "A second text, such as a query's document. Adds token_type_ids.", None, READING
    )
    labels: str | None = declare(
        "Learn every assistant message, or only the last.",
        None, CHATS, choices=("assistant", "last"), metavar="assistant|last",
    )  # fmt: skip
    prompt_column: str | None = declare(
        "It comes before the text or the messages, and is not learned.", None, CHATS
    )
    prompt_template: str | None = declare(
        "Make the prompt of several columns, as '{{ instruction }}\\n{{ input }}'.", None, CHATS
    )
    as_chat: bool = declare(
        "Make the prompt a user's message, and the column the answer.", False, CHATS
    )
    system_column: str | None = declare("A chat's system prompt. Default: system.", None, CHATS)
    rejected_column: str | None = declare(
        "Write preference pairs. The other column is the chosen answer.", None, CHATS
    )
    pairs: str | None = declare(
        "Write the prompt apart from the answers, for DPO, or in each, for a reward model.",
        None, CHATS, choices=("split", "whole"), metavar="split|whole",
    )  # fmt: skip
    chat_template: str | None = declare("A template's file. Default: the model's own.", None, CHATS)
    date: str | None = declare(
        "The day that the template takes for today. Default: that on which the job began.",
        None, CHATS, metavar="YYYY-MM-DD",
    )  # fmt: skip
    drop: tuple[str, ...] = declare(
        f"What the template may leave out, of {','.join(DROPS)}.", (), CHATS, choices=DROPS
    )
    sanitize_control_tokens: bool | None = declare(
        "Encode control tokens in any message as text. Default: users' and tools' special tokens.",
        None, CHATS,
    )  # fmt: skip
    append_eod: str | None = declare("A token to end each document with.", None, TOKENS)
    split_special_tokens: bool = declare(
        "Encode the text of special tokens as plain text.", False, TOKENS
    )
    add_special_tokens: bool = declare("Add the tokenizer's BOS and EOS.", True, TOKENS)
    max_length: int | None = declare("Keep at most so many ids a document.", None, TOKENS)
    overlong: str = declare(
        "For a document with more ids than that.",
        "truncate", TOKENS, choices=("truncate", "drop"), metavar="truncate|drop",
    )  # fmt: skip
    min_length: int | None = declare("Drop the documents that have fewer ids.", None, TOKENS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and self.rejected_column:
            raise SettingsError(f"a preference pair has no labels; drop {option('labels')}")
        if self.text_template is not None and (self.rejected_column or self.column != "text"):
            raise SettingsError(
                f"{option('text_template')} makes the text, so it takes no {option('column')} or "
                f"{option('rejected_column')}"
            )
        self._refuse_together("prompt_column", "prompt_template")
        for other in "labels", *_PROMPTS, "rejected_column", "system_column", "append_eod":
            self._refuse_together("pair_column", other)
        if self.as_chat and not (self.has_prompt or self.rejected_column):
            needed = " or ".join(option(name, ...) for name in _PROMPTS)
            raise SettingsError(f"{option('as_chat', True)} needs {needed}")
        if self.pairs == "whole" and not self.rejected_column:
            raise SettingsError(
                f"{option('pairs', 'whole')} needs {option('rejected_column', ...)}"
            )
        if self.rejected_column and not self.pairs:
            raise SettingsError(
                f"say how to write the pairs: {option('pairs', 'split')} for DPO, which takes the "
                f"prompt apart from the answers, or {option('pairs', 'whole')} for a reward model"
            )
        vars(self)["pairs"] = self.pairs or "split"  # as every manifest has it for other rows
        if self.date is not None:
            try:
                vars(self)["date"] = datetime.date.fromisoformat(str(self.date)).isoformat()
            except ValueError:
                self.expect("date", False, "a day such as 2026-03-31")
        if self.overlong == "drop" and self.max_length is None:
            raise SettingsError(f"{option('overlong', 'drop')} needs {option('max_length', ...)}")
        for name, most in ("max_length", None), ("min_length", self.max_length):
            if (length := getattr(self, name)) is not None:
                self.expect(
                    name,
                    type(length) is not bool and hasattr(length, "__index__") and length >= 0,
                    "0 or more",
                )
                self.expect(name, most is None or length <= most, f"at most {option('max_length')}")

    def _refuse_together(self, first: str, second: str) -> None:
        if getattr(self, first) and getattr(self, second):
            raise SettingsError(f"{option(first)} and {option(second)} cannot be used together")

    def compiled(self, name: str) -> "TextTemplate | None":
        """`text_template` or `prompt_template`."""
        if getattr(self, name) is None:
            return None
        with importing:  # Jinja is slow to import
            from raytok.training.text_template import compile_text_template
        return compile_text_template(getattr(self, name), name)

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns that the ids are made of."""
        text, prompt = (t.columns if t else () for t in map(self.compiled, _TEMPLATES))
        return tuple(dict.fromkeys([*text, *self.named_sources, *prompt]))

    @property
    def named_sources(self) -> dict[str, str]:
        """Those that hold text or messages, and do not go through a template. With each, the option
        that names it."""
        names = ["column"] * (self.text_template is None) + _OTHER_COLUMNS
        return {getattr(self, name): name for name in names if getattr(self, name) is not None}

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt_column or self.prompt_template)

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.has_prompt) and not self.rejected_column

    @property
    def id_columns(self) -> tuple[str, ...]:
        if self.rejected_column:
            return PAIR_COLUMNS[self.pairs == "whole" :]
        if self.pair_column:
            return IDS_COLUMN, TYPES_COLUMN
        return (IDS_COLUMN, LABELS_COLUMN) if self.has_labels else (IDS_COLUMN,)

    @property
    def token_columns(self) -> tuple[str, ...]:
        """The first of those, which hold tokens."""
        return self.id_columns if self.rejected_column else (IDS_COLUMN,)

    @property
    def takes_text(self) -> bool:
        """Whether a column of text is encoded as it stands, with no look at each row."""
        return len(self.id_columns) == 1 and self.text_template is None and not self.system_column

    @property
    def is_corpus(self) -> bool:
        """Whether text is never looked into for a chat in JSON."""
        return self.takes_text and self._column_name in TEXT_COLUMNS

    @property
    def is_rendered(self) -> bool:
        """Whether each row is likely to go through Python. Only the speed depends on it."""
        return not self.takes_text or self._column_name.startswith(_CHAT_NAMES)

    @property
    def _column_name(self) -> str:
        return self.column.rpartition(".")[2].strip().lower()

    @property
    def optional_sources(self) -> tuple[str, ...]:
        """The columns that are read if they are there."""
        finds_prompt = bool(self.rejected_column) and not self.has_prompt
        return *CHAT_COLUMNS, *["prompt"] * finds_prompt
