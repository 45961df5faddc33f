"""Everything that needs a card, offline and inside ten minutes, into one JSON file.

`gpu.sh` runs this on a bare machine. The tests take their tokenizers and text from tests/assets.py.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = ["tests/engines/test_pipelines.py", "tests/engines/cuda/test_engine.py"]
# Between them, these pipelines launch every kernel.
SANITIZED = "test_the_kernels_give and (nfc or prepend or falcon)"
BUILD = """
cmake -S raytok/engines/native/csrc -B "$1" -DCMAKE_BUILD_TYPE=Release \\
    -DPython_EXECUTABLE="$0" -Dnanobind_DIR="$("$0" -m nanobind --cmake_dir)"
cmake --build "$1" --parallel
cmake --install "$1" --prefix .
"""


def steps(arguments, benchmark_file, scratch):
    """Each with its share of the time, the most telling first."""
    where = "emulator" if arguments.rehearse else "card"
    benchmark = [sys.executable, "-m", "benchmarks.cuda", "--json", benchmark_file]
    benchmark += ["--tokenizer", arguments.tokenizer, "--corpus", arguments.corpus]
    benchmark += ["--megabytes", "2" if arguments.rehearse else "256"]
    benchmark += ["--tokenizers-1", arguments.tokenizers_1] if arguments.tokenizers_1 else []
    yield "build", 3, ["sh", "-ec", BUILD, sys.executable, Path(scratch, "build")]
    yield "first contact", 1, [*PYTEST, KERNEL_TESTS[0], "-k", f"{where} and {SANITIZED}"]
    yield "benchmark", 6, benchmark
    yield "kernel tests", 3, [*PYTEST, *KERNEL_TESTS, "-k", where]
    for tool in ("memcheck", "racecheck", "synccheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        tests = [*PYTEST, KERNEL_TESTS[0], "-k", f"{where} and {SANITIZED}"]
        if not arguments.rehearse:
            yield f"compute-sanitizer {tool}", 1, sanitizer + tests
    pool_tests = "every_request or small_requests or file_job or killed_worker or context_breaks"
    yield "pool", 2, [*PYTEST, "tests/pool/test_pool.py", "-k", f"{where} and ({pool_tests})"]
    yield "real tokenizers", 4, [*PYTEST, "tests/test_real_tokenizers.py", "-k", where]


def run(command, timeout_s, environment):
    if not shutil.which(command[0]):
        return {"passed": False, "output": [f"{command[0]} is not installed"]}
    started = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        env=environment, start_new_session=True,
    ) as process:  # fmt: skip
        try:
            output = process.communicate(timeout=timeout_s)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nstopped after {timeout_s:.0f} s"
    nothing_ran = "pytest" in command and " passed" not in output
    passed = process.returncode == 0 and not nothing_ran
    lines = output.splitlines()[-1 if passed else -60 :]
    return {"passed": passed, "seconds": time.monotonic() - started, "output": lines}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="under the emulator, with no sanitizer"
    )
    parser.add_argument("--tokenizers-1", help="a Python that has tokenizers 1.0")
    parser.add_argument("--seconds", type=float, default=580, help="for all the steps together")
    parser.set_defaults(json=Path("gpu.json"))
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    results = {"rehearsal": arguments.rehearse, "steps": {}}

    with tempfile.TemporaryDirectory() as scratch:
        benchmark_file = arguments.json.with_suffix(".benchmark.json")  # kept if this is killed
        benchmark_file.unlink(missing_ok=True)
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "RAYTOK_COMPILE_CACHE_DIR": scratch,
            "RAYTOK_CUDA_EMULATOR": str(int(arguments.rehearse)),
        }
        plan = list(steps(arguments, benchmark_file, scratch))
        for index, (name, share, command) in enumerate(plan):
            # A step may overrun its share by half; what it leaves unused goes to the later ones.
            fraction = min(1.5 * share / sum(later for _, later, _ in plan[index:]), 1)
            outcome = run(command, fraction * (deadline - time.monotonic()), environment)
            print(f"{name}: {'passed' if outcome['passed'] else 'FAILED'}", file=sys.stderr)
            results["steps"][name] = outcome
            if benchmark_file.exists():
                results["benchmark"] = json.loads(benchmark_file.read_text())
            arguments.json.write_text(json.dumps(results))  # in case the machine is taken away
    benchmark_file.unlink(missing_ok=True)
    harness.report(results, arguments.json)
    sys.exit(not all(step["passed"] for step in results["steps"].values()))


if __name__ == "__main__":
    main()
