"""Renders chats, and hands the core their text. Plain prompts pass through."""

from collections.abc import Callable, Sequence
from importlib import import_module

from raytok.chat.masking import ControlTokens
from raytok.chat.media import with_images
from raytok.chat.request import Chat
from raytok.chat.truncation import text_before_ending
from raytok.core.core import Core
from raytok.core.prompt import Prompt
from raytok.data.rows import Rows
from raytok.engines.options import EncodeOptions
from raytok.errors import EngineError, InputError
from raytok.forks import importing
from raytok.tokens import Ids, shared_length

_BARE = EncodeOptions()


def encode(core: Core, request: Prompt | Chat) -> Ids:
    prompt, finish = _prepared(core, request)
    ids = core.encode_prompt(prompt)
    return finish(ids) if finish else ids


def encode_unmeasured(core: Core, request: Prompt | Chat) -> Ids:
    """A chat's text is checked only once something is wrong with it."""
    try:
        return encode(core, request)
    except (InputError, EngineError):
        _ = request.nbytes  # raises again, with the name of the message
        raise


def encode_all(core: Core, requests: Sequence[Prompt | Chat]) -> list[Ids]:
    """All their text goes to the engine together."""
    prompts, finishes = zip(*(_prepared(core, request) for request in requests), strict=True)
    encoded = zip(core.encode_prompts(prompts), finishes, strict=True)
    return [finish(ids) if finish else ids for ids, finish in encoded]


def warm_up(core: Core) -> None:
    """Do now what some request would otherwise wait for."""
    core.warm_up()
    if core.spec.chat_templates:
        with importing:
            import_module("raytok.chat.jinja.environment")


def _prepared(core: Core, chat: Prompt | Chat) -> tuple[Prompt, Callable[[Ids], Ids] | None]:
    """What to encode, and what is still to be done with its ids."""
    if isinstance(chat, Prompt):
        return chat, None
    options, template = chat.options, chat.template_of(core.spec)
    variables, finding = chat.prepare(template)
    variables, sanitizer = core.derived(ControlTokens).mask(
        template, variables, chat.sanitize, options.split_special_tokens
    )
    text = template.render(variables, chat.continued_field)
    has_images = finding.placeholders or chat.image_tokens
    if not (sanitizer or has_images) and options.max_length is None:
        return Prompt((text,), options, len(text), "chat"), None

    def count_ending(ids: Ids) -> int:
        """Returns how many of the last ids truncation must spare."""
        is_continued = chat.continued_field is not None
        if (chat.is_for_vllm and "messages" in chat.drop) or (
            is_continued and options.truncation_side == "left"
        ):
            return 0
        rest = text_before_ending(template, variables, text, is_continued)
        others = sanitizer.encode(core, rest) if sanitizer else core.encode_text(rest, _BARE)
        return len(ids) - shared_length(ids, others)

    def finish(bare: Ids) -> Ids:
        bare = sanitizer.checked(bare, text) if sanitizer else bare
        ids = with_images(bare, finding.placeholders, chat.image_tokens, core.reference)
        is_cut = options.would_cut(Rows.one(ids)).any()
        if is_cut and has_images:
            raise InputError(
                f"a chat with images cannot be cut, and its {len(ids)} ids are over "
                f"max_length={options.max_length}; leave out some of its messages"
            )
        ending = count_ending(ids) if is_cut else 0
        return options.join([ids], spares_bos=True, spared_ending=ending)

    parts = tuple(sanitizer.parts(core, text)) if sanitizer else (text,)
    return Prompt(parts, _BARE, len(text), "chat"), finish
