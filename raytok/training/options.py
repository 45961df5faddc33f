"""The options that decide what ids a row gets, and the columns that hold them."""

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
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
CHAT_COLUMNS = ("tools", "functions", "system", "chat_template_kwargs")
"""They go to the chat template, if a row has them."""
TEXT_COLUMNS = ("text", "content")
"""A corpus may have a document that is a chat in JSON. In these, it stays a document."""

IGNORED = -100
"""The label of a token that is not learned."""

READING, TOKENS, CHATS = "Reading", "Tokens", "Chats and labels"


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(Options):
    column: str = declare(
        "The column that holds the text or the messages, as meta.text.", "text", READING
    )
    text_template: str | None = declare(
        "Make the text of several columns, as '{{ title }}\\n{{ body }}'.", None, READING
    )
    labels: str | None = declare(
        "Learn every assistant message, or only the last.",
        None, CHATS, choices=("assistant", "last"), metavar="assistant|last",
    )  # fmt: skip
    prompt_column: str | None = declare(
        "It comes before the text or the messages, and is not learned.", None, CHATS
    )
    rejected_column: str | None = declare(
        "Write preference pairs. The other column is the chosen answer.", None, CHATS
    )
    chat_template: str | None = declare("A template's file. Default: the model's own.", None, CHATS)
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and self.rejected_column:
            raise SettingsError(f"a preference pair has no labels; drop {option('labels')}")
        if self.text_template is not None and (self.rejected_column or self.column != "text"):
            raise SettingsError(
                f"{option('text_template')} makes the text, so it takes no {option('column')} or "
                f"{option('rejected_column')}"
            )

    @property
    def compiled_text_template(self) -> "TextTemplate | None":
        if self.text_template is None:
            return None
        with importing:  # Jinja is slow to import
            from raytok.training.text_template import compile_text_template
        return compile_text_template(self.text_template)

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns that the ids are made of."""
        names = (
            self.compiled_text_template.columns if self.compiled_text_template else [self.column]
        )
        others = filter(None, [self.prompt_column, self.rejected_column])
        return tuple(dict.fromkeys([*names, *others]))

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

    @property
    def is_corpus(self) -> bool:
        """Whether text is never looked into for a chat in JSON."""
        return self.takes_text and self.column.rpartition(".")[2].strip().lower() in TEXT_COLUMNS

    @property
    def optional_sources(self) -> tuple[str, ...]:
        """The columns that are read if they are there."""
        finds_prompt = bool(self.rejected_column) and not self.prompt_column
        return *CHAT_COLUMNS, *["prompt"] * finds_prompt
