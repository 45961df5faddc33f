"""The program's entry. It takes over Ctrl-C before it imports anything that takes time."""

import os
import signal
import sys
from typing import NoReturn

INTERRUPTED = 128 + signal.SIGINT
GRACE_S = 5
"""How long a command may take to tidy up. A job loses no finished part if it is cut short."""

_INCOMPLETE = (
    "interrupted, so the output folder is incomplete; run the same command again to carry on"
)


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        from raytok import cli

        cli.main()
    finally:
        # Whatever a library has made of the KeyboardInterrupt, the handler shows that it came.
        if signal.signal(signal.SIGINT, signal.SIG_IGN) is _leave:
            _leave()


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, _leave)
    signal.signal(signal.SIGALRM, _leave)
    signal.alarm(GRACE_S)
    raise KeyboardInterrupt


def _leave(*_: object) -> NoReturn:
    """Says how to go on, and exits without waiting for any thread."""
    for number in signal.SIGINT, signal.SIGALRM:
        signal.signal(number, signal.SIG_IGN)
    message = _INCOMPLETE if sys.argv[1:2] in (["encode"], ["pack"]) else "interrupted"
    if message is _INCOMPLETE and "--overwrite" in sys.argv:
        message += ", without --overwrite to keep the parts that are finished"
    os.write(2, f"raytok: {message}\n".encode())
    os._exit(INTERRUPTED)


if __name__ == "__main__":
    main()
