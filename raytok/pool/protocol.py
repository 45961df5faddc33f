"""What a call to a worker carries: a ticket and a payload.

Ray passes `bytes` as they are. Anything else goes through cloudpickle and msgpack, which costs
more than encoding a short prompt does, and leaves a UTF-8 copy on the caller's string. So a prompt
that is one string is packed by hand.
"""

import marshal
from typing import Any, NamedTuple

from raytok.frontend.request import Prompt, shared_shape


class Ticket(NamedTuple):
    id: int
    client: int
    nbytes: int


Message = bytes | tuple[Ticket, Any]


def pack(ticket: Ticket, payload: Any) -> Message:
    is_prompt = type(payload) is Prompt
    if not (is_prompt and len(payload.parts) == 1 and type(payload.parts[0]) is str):
        return ticket, payload
    options, max_length, side = payload.shape
    shape = options.before, options.after, options.split_special_tokens, max_length, side
    return marshal.dumps((tuple(ticket), payload.parts, shape))


def unpack(message: Message) -> tuple[Ticket, Any]:
    if not isinstance(message, bytes):
        return message
    numbers, parts, shape = marshal.loads(message)
    ticket = Ticket(*numbers)
    return ticket, Prompt(parts, shared_shape(*shape), ticket.nbytes)
