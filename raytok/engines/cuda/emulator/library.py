"""Builds the kernels with the host's C++ compiler, and calls them."""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from raytok.cache import cached
from raytok.engines.cuda import layout
from raytok.errors import EngineError
from raytok.settings import Settings

WORK_COUNTERS = ("dfa_steps", "pieces", "piece_probes", "pair_probes", "merge_steps")

_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing"]
if platform.system() == "Linux":  # on macOS, a library calls its own functions anyway
    _FLAGS.append("-Wl,-Bsymbolic")
_SHARED_DECLARATION = re.compile(r"__shared__ (\w+) (\w+)([^;]*);")


class Library:
    def __init__(self, source: str, flags: Sequence[str], settings: Settings) -> None:
        self.bounds = layout.kernel_bounds(source)
        program = "\n".join(
            [
                (files(__package__) / "cuda.h").read_text("utf-8"),
                _SHARED_DECLARATION.sub(r"auto& \2 = emulator::shared<\1\3>([] {});", source),
                *(f"EXPORT_KERNEL({name})" for name in self.bounds),
            ]
        )
        command = [os.environ.get("CXX", "c++"), *_FLAGS, *flags, "-x", "c++", "-"]
        key = f"{platform.machine()} {platform.libc_ver()} {command} {program}"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.so")
            binary = cached(settings, "emulator", key, lambda: _compile(command, program, path))
            path.write_bytes(binary)
            self._code = ctypes.CDLL(str(path))
        self._code.emulator_launch.restype = ctypes.c_char_p
        self._code.emulator_work.restype = ctypes.POINTER(ctypes.c_uint64)
        self.signatures = {name: self._signature(name) for name in self.bounds}
        self._lock = threading.Lock()  # the fibers are global

    def _signature(self, kernel: str) -> list[str]:
        describe = self._code[f"{kernel}_signature"]
        describe.restype = ctypes.c_char_p
        return str(describe().decode()).split()

    def launch(
        self, kernel: str, blocks: int, threads: int, values: Sequence[int], reverse: bool
    ) -> None:
        call, arguments = getattr(self._code, f"{kernel}_call"), (ctypes.c_void_p * len(values))
        with self._lock:
            failure = self._code.emulator_launch(call, arguments(*values), blocks, threads, reverse)
        if failure:
            raise EngineError(f"{kernel}: {failure.decode()}")

    def work(self) -> dict[str, int]:
        """What the kernels have done so far in this process."""
        counts = self._code.emulator_work()
        return {name: counts[index] for index, name in enumerate(WORK_COUNTERS)}


load_library = cache(Library)


def _compile(command: list[str], program: str, output: Path) -> bytes:
    # A sanitizer that is preloaded into Python has no business in the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        subprocess.run(
            [*command, "-o", output],
            input=program, env=environment, capture_output=True, encoding="utf-8", check=True,
        )  # fmt: skip
    except OSError as error:
        raise EngineError(f"the emulator needs a C++ compiler; set CXX to one: {error}") from None
    except subprocess.CalledProcessError as error:
        raise EngineError(f"the emulator does not compile:\n{error.stderr}") from None
    return output.read_bytes()
