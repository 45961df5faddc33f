"""What a call to a worker carries: a ticket and a payload.

Ray passes `bytes` as they are. Anything else goes through cloudpickle and msgpack, which costs
more than encoding a short prompt does, so such a prompt is packed by hand.
"""

import marshal
from typing import Any, NamedTuple

from raytok.text.request import Prompt, shared_shape

MAX_PACKED_BYTES = 64 * 1024


class Ticket(NamedTuple):
    id: int
    client: int
    nbytes: int


Message = bytes | tuple[Ticket, Any]


def pack(ticket: Ticket, payload: Any) -> Message:
    is_short = type(payload) is Prompt and ticket.nbytes <= MAX_PACKED_BYTES
    if not (is_short and len(payload.parts) == 1 and type(payload.parts[0]) is str):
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
