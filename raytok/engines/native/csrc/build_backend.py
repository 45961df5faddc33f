"""scikit-build-core's hooks, with the `ziglang` package as the compiler on a Linux with none."""

import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from typing import Any

from scikit_build_core import build

_ZIG = "ziglang>=0.14,<0.17; platform_machine == 'x86_64' or platform_machine == 'aarch64'"
_TRIAL = "#include <algorithm>\n#include <span>\nauto sort = std::ranges::sort;"

Config = dict[str, Any] | None


def _has_compiler() -> bool:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    try:
        return not subprocess.run(command, input=_TRIAL, text=True, capture_output=True).returncode
    except OSError:
        return False


def _with_compiler(config: Config) -> Config:
    """Whoever names a target is building for another machine, and gets zig in any case."""
    if platform.system() != "Linux" or _has_compiler():
        return config
    library, version = platform.libc_ver()
    system = f"gnu.{version}" if library == "glibc" else "musl"
    zig = {"cmake.define.RAYTOK_ZIG_TARGET": f"{platform.machine()}-linux-{system}"}
    return zig | (config or {})


def _requirements(hook: Callable[[Config], list[str]]) -> Callable[[Config], list[str]]:
    def requirements(config_settings: Config = None) -> list[str]:
        uses_zig = "cmake.define.RAYTOK_ZIG_TARGET" in (_with_compiler(config_settings) or {})
        return hook(config_settings) + [_ZIG] * uses_zig

    return requirements


def _builder(hook: Callable[[str, Config, str | None], str]) -> Callable[..., str]:
    def builder(
        wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
    ) -> str:
        return hook(wheel_directory, _with_compiler(config_settings), metadata_directory)

    return builder


get_requires_for_build_wheel = _requirements(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _requirements(build.get_requires_for_build_editable)
get_requires_for_build_sdist = build.get_requires_for_build_sdist
build_wheel = _builder(build.build_wheel)
build_editable = _builder(build.build_editable)
build_sdist = build.build_sdist
