"""Renders chats, and hands the core their text. Plain prompts pass through."""

from collections.abc import Callable, Sequence
from importlib import import_module

from raytok.chat.masking import ControlTokens
from raytok.chat.request import Chat
from raytok.core.core import Core
from raytok.core.prompt import Prompt
from raytok.data.rows import Rows
from raytok.engines.options import EncodeOptions
from raytok.errors import EngineError, InputError
from raytok.forks import importing
from raytok.tokens import Ids, shared_length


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
    variables, sanitizer = core.derived(ControlTokens).mask(
        template, chat.checked_variables(template), chat.sanitize, options.split_special_tokens
    )
    text = template.render(variables, chat.continued_field)
    if not sanitizer and options.max_length is None:
        return Prompt((text,), options, len(text), "chat"), None

    def finish(ids: Ids) -> Ids:
        ids, ending = sanitizer.checked(ids, text) if sanitizer else ids, 0
        keeps = chat.keeps_generation_prompt and variables["add_generation_prompt"]
        if keeps and options.would_cut(Rows.one(ids)).any():
            rest = template.render(variables | {"add_generation_prompt": False})
            others = (
                sanitizer.encode(core, rest)
                if sanitizer
                else core.encode_text(rest, EncodeOptions())
            )
            ending = len(ids) - shared_length(ids, others)
        return options.join([ids], spares_bos=True, spared_ending=ending)

    parts = tuple(sanitizer.parts(core, text)) if sanitizer else (text,)
    return Prompt(parts, EncodeOptions(), len(text), "chat"), finish
