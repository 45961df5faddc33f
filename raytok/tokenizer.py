"""The tokenizer in this process."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from raytok.arguments import IdsLike, PromptLike, Records, Texts
from raytok.data.documents import Documents
from raytok.data.rows import Side
from raytok.engines.cuda.interface import DeviceRows
from raytok.engines.options import EncodeOptions
from raytok.engines.selection import candidates
from raytok.frontend.core import Core
from raytok.frontend.request import Chat, Prompt
from raytok.frontend.streamer import Streamer
from raytok.loading import files
from raytok.loading.spec import Override, load
from raytok.settings import Settings
from raytok.tokens import TokenIds, from_bytes


class Tokenizer:
    """Encodes in this process, with exactly the ids of Hugging Face `tokenizers`.

    Make one with `load`. One object may be used from many threads. Unpickling one loads it again.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")
    >>> tokenizer.encode("Hello, world")
    TokenIds([15496, 11, 995])
    """

    def __init__(self, core: Core) -> None:
        self._core, self._encode_short = core, core.prompts.encode

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._core,)

    @classmethod
    def load(
        cls,
        source: files.Source,
        engine: str = "auto",
        *,
        add_bos: Override = None,
        add_eos: Override = None,
        revision: str | None = None,
        cache_dir: files.Source | None = None,
        token: str | bool | None = None,
        settings: Settings | None = None,
    ) -> Tokenizer:
        """Load from a hub id, a folder, a `tokenizer.json`, a `tekken.json` or a rank file.

        `engine="auto"` takes the fastest engine that passes its probe; `"cuda"`, `"cpu"` or
        `"reference"` takes that one or raises. With a GPU, `"auto"` still gives the CPU the calls
        that it would finish sooner. BOS and EOS follow the file's post-processor,
        unless `add_bos` or `add_eos` is True, False, or `"config"` to follow
        `tokenizer_config.json`. `revision`, `cache_dir` and `token` go to the hub client.
        """
        settings, kinds = settings or Settings(), candidates(engine)
        found = files.find(source, revision, cache_dir, token)
        spec, reference = load(found, settings, add_bos, add_eos)
        return cls(Core(spec, settings, kinds, engine, reference))

    @property
    def engine(self) -> str:
        """The engine that serves: `"cuda"`, `"cuda-emulated"`, `"cpu"` or `"reference"`."""
        return self._core.engine.name

    def encode(
        self,
        prompt: PromptLike,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
    ) -> TokenIds:
        """The ids of a string, or of a list that mixes strings with ids, which pass through.

        `split_special_tokens` encodes the text of special tokens as ordinary text. `max_length`
        drops ids from `truncation_side`, and keeps the special tokens.

        >>> Tokenizer.load("openai-community/gpt2").encode([[1, 2], " go", 3], max_length=3)
        TokenIds([1, 2, 467])
        """
        if max_length is None and truncation_side == "right":
            ids = self._encode_short(prompt, add_special_tokens, split_special_tokens)
            if ids is not None:
                return from_bytes(ids)
        options = EncodeOptions.of(
            self._core.spec, add_special_tokens, split_special_tokens, max_length, truncation_side
        )
        if isinstance(prompt, str):
            return TokenIds(self._core.encode_text(prompt, options))
        return TokenIds(self._core.encode_prompt(Prompt.of(prompt, options)))

    def encode_batch(
        self,
        texts: Texts,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        device: bool = False,
    ) -> pa.LargeListArray | DeviceRows:
        """The ids of a list of strings or an Arrow string array, as `large_list<int32>`.

        With `device=True` the result is a pair `(ids, offsets)` of CuPy arrays on the GPU.

        >>> Tokenizer.load("openai-community/gpt2").encode_batch(["Hi there", ""]).to_pylist()
        [[17250, 612], []]
        """
        options = EncodeOptions.of(
            self._core.spec, add_special_tokens, split_special_tokens, max_length, truncation_side
        )
        if device:
            return self._core.encode_to_device(Documents.of(texts), options)
        return self._core.encode_documents(Documents.of(texts), options).to_arrow()

    def encode_chat(
        self,
        messages: Records,
        tools: Records | None = None,
        add_generation_prompt: bool = True,
        sanitize_control_tokens: bool = False,
        *,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        **variables: object,
    ) -> TokenIds:
        """Render the model's chat template as transformers does, and encode the result.

        `sanitize_control_tokens` encodes control-token text inside the chat as ordinary text.
        `continue_final_message` leaves the last message open. `chat_template` is the name of one
        of the model's templates, or a template's text. Other keywords are variables for the
        template. It alone adds special tokens, whatever `add_special_tokens` says.

        >>> tokenizer = Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokenizer.decode(tokenizer.encode_chat([{"role": "system", "content": "Hi"}]))
        '<|im_start|>system\\nHi<|im_end|>\\n<|im_start|>assistant\\n'
        """
        chat = Chat.of(
            self._core.spec, messages, tools, add_generation_prompt, sanitize_control_tokens,
            continue_final_message=continue_final_message, chat_template=chat_template,
            split_special_tokens=split_special_tokens, max_length=max_length,
            truncation_side=truncation_side, **variables,
        )  # fmt: skip
        return TokenIds(self._core.encode_prompt(chat))

    def decode(self, ids: IdsLike, skip_special_tokens: bool = False) -> str:
        """The text of a sequence of ids. An id outside the vocabulary is an error."""
        return self._core.decoder.decode(ids, skip_special_tokens)

    def decode_batch(
        self, rows: Iterable[IdsLike | None] | DeviceRows, skip_special_tokens: bool = False
    ) -> pa.LargeStringArray:
        """The text of each row of ids. `rows` are lists of ids, or an Arrow list array.

        A row that is null gives null. Ids that are on the GPU are decoded there: a CuPy or DLPack
        array with a row for each text, or the pair that `encode_batch(device=True)` gave.

        >>> Tokenizer.load("openai-community/gpt2").decode_batch([[17250, 612], []]).to_pylist()
        ['Hi there', '']
        """
        return self._core.decode_batch(rows, skip_special_tokens)

    def streamer(self, prompt_ids: IdsLike = (), skip_special_tokens: bool = False) -> Streamer:
        """Decodes the ids that follow `prompt_ids` as they come, never half a character.

        >>> streamer = Tokenizer.load("openai-community/gpt2").streamer([17250])
        >>> [streamer.put(token) for token in (12520, 234, 232)], streamer.finish()
        ([' ', '', '🌊'], '')
        """
        return Streamer(self._core.decoder, prompt_ids, skip_special_tokens)

    def metrics(self) -> dict[str, Any]:
        """`"calls"`, `"bytes"` and `"tokens"` by engine, `"fallbacks"` by reason, and `"cache"`."""
        return self._core.metrics()

    def __repr__(self) -> str:
        return f"Tokenizer({self._core.spec.name!r}, engine={self.engine!r})"
