"""A real `raytok serve`, on a free port of this machine."""

import contextlib
import os
import re
import subprocess
import sys

import httpx
import ray


@contextlib.contextmanager
def serving(*arguments, **variables):
    """The process, and a client for it. Unless it has none, the server joins the test's Ray."""
    command = [sys.executable, "-m", "raytok", "serve", "--port", "0"]
    if "--no-ray" not in arguments:
        command += ["--address", ray.get_runtime_context().gcs_address]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
    ) as process:
        try:
            lines = []
            while not (found := re.search(r" at (http://\S+)$", line := process.stderr.readline())):
                lines.append(line)
                assert line, "".join(lines)
            with httpx.Client(base_url=found[1], timeout=60, trust_env=False) as client:
                yield process, client
        finally:
            process.terminate()
            complaints = process.communicate(timeout=60)[1]
    assert "Traceback" not in complaints and process.returncode == 0, complaints
