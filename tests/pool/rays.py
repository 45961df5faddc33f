"""Makes the Rays that tests start cheap. Nearly all their cost is processes that import Ray.

So the monitors are left out, and a raylet runs this file in place of its agents and its workers.
Each is then forked from one process that has done the imports, with no runtime environment. A
private Ray that a test starts in another process stays as users get it.
"""

import marshal
import os
import re
import runpy
import select
import signal
import socket
import sys
import time
from contextlib import suppress

_AGENT = re.compile(r"(--\w+_agent_command=\S+) -u")
_NO_FORKS = "TEST_RAY_CANNOT_FORK"


def lighten():
    from unittest.mock import patch

    import ray
    from ray._private import node, ray_constants, services

    def start_process(command, *arguments, start=services.start_ray_process, **options):
        return start([_AGENT.sub(rf"\1 {__file__}", c) for c in command], *arguments, **options)

    if int(ray.__version__.split(".")[1]) < 61:  # a worker's ids are settled by the import
        os.environ[_NO_FORKS] = "1"
    patch.object(services, "start_ray_process", start_process).start()
    patch.object(ray_constants, "SETUP_WORKER_FILENAME", __file__).start()
    for unused in "start_api_server", "start_monitor", "start_log_monitor":
        patch.object(node.Node, unused).start()


def _stand_in(raylet):
    """Asks for a fork. That and this process end together."""
    path = os.path.join(os.environ["RAY_TMPDIR"], f"forks-{raylet}")
    with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):  # if it is not the first
        listener.bind(path)
        listener.listen(64)
        if not os.fork():
            _serve_forks(listener, raylet)
    with socket.socket(socket.AF_UNIX) as line:
        while line.connect_ex(path) and os.getppid() == raylet:
            time.sleep(0.01)
        line.sendall(marshal.dumps((sys.argv, dict(os.environ))))
        line.recv(1)


def _serve_forks(listener, raylet):
    os.setsid()
    import raytok.pool.control.router  # noqa: F401

    ends = {}  # by pid: what becomes readable when its stand-in ends, and when it does
    raylet_end = os.pidfd_open(raylet)
    while True:
        watched = [raylet_end, listener.fileno(), *(fd for pair in ends.values() for fd in pair)]
        ready = set(select.select(watched, [], [])[0])
        for pid in [pid for pid in ends if ready & {raylet_end, *ends[pid]}]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            for fd in ends.pop(pid):
                os.close(fd)
                watched.remove(fd)
        if raylet_end in ready:
            os.unlink(listener.getsockname())
            os._exit(0)
        if listener.fileno() in ready:
            line = listener.accept()[0].detach()
            with suppress(EOFError):  # it has been killed already
                with open(line, "rb", closefd=False) as message:
                    sys.argv, variables = marshal.load(message)
                if not (pid := os.fork()):
                    listener.detach()
                    _run(variables, [line, *watched])
                ends[pid] = line, os.pidfd_open(pid)


def _run(variables, inherited):
    for fd in inherited:
        os.close(fd)
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    _run_script()


def _run_script():
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    del sys.path[0]
    sys.argv = [a for a in sys.argv[1:] if not a.startswith(("--language", "--serialized-runtime"))]
    _run_script() if os.getenv(_NO_FORKS) else _stand_in(os.getppid())
