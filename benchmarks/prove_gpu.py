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
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks import harness
from tests.assets import BPE, EMULATED

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PIPELINES = "tests/engines/test_pipelines.py"
EVERY_KERNEL = "test_the_kernels_give and (nfc or prepend or falcon)"
POOL_TESTS = "every_request or small_requests or file_job or killed_worker or context_breaks"
BUILD = """
cmake -S raytok/engines/native/csrc -B "$1" -DCMAKE_BUILD_TYPE=Release \\
    -DPython_EXECUTABLE="$0" -Dnanobind_DIR="$("$0" -m nanobind --cmake_dir)"
cmake --build "$1" --parallel
cmake --install "$1" --prefix .
"""


def stages(arguments, benchmark_file, scratch):
    """Each with its share of the time and its steps, which run side by side."""
    where = "emulator" if arguments.rehearse else "card"

    def tests(selection, *files):
        return [*PYTEST, *files, "-k", f"{where} and ({selection or where})"]

    benchmark = [sys.executable, "-m", "benchmarks.cuda", "--json", benchmark_file]
    benchmark += ["--tokenizer", arguments.tokenizer, "--corpus", arguments.corpus]
    benchmark += ["--megabytes", "2" if arguments.rehearse else "256"]
    benchmark += ["--tokenizers-1", arguments.tokenizers_1] if arguments.tokenizers_1 else []
    every_kernel = tests(EVERY_KERNEL, PIPELINES)
    checks = {
        "pool": tests(POOL_TESTS, "tests/pool/test_pool.py"),
        "pipelines": tests("", PIPELINES),
        "jobs and lanes": tests("", "tests/engines/cuda/test_engine.py"),
        "the interface": tests("", "tests/test_tokenizer.py"),
    }
    for tool in () if arguments.rehearse else ("memcheck", "racecheck", "synccheck"):
        checks[tool] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *every_kernel]
    for name in EMULATED if arguments.rehearse else BPE:
        checks[name] = tests(name, "tests/test_real_tokenizers.py")
    if arguments.quick:  # the suite runs these tests itself, so here they need only be found
        files = {word for check in checks.values() for word in check if word.startswith("tests/")}
        yield 1, {"first contact": every_kernel}
        yield 1, {"selections": [*tests("", *sorted(files)), "--setup-plan"]}
        yield 4, {"benchmark": benchmark}
        return
    yield 2, {"build": ["sh", "-ec", BUILD, sys.executable, Path(scratch, "build")]}
    yield 1, {"first contact": every_kernel}
    yield 4, {"benchmark": benchmark}
    yield 4, checks


def run(command, deadline, environment):
    if not shutil.which(command[0]):
        return {"passed": False, "output": [f"{command[0]} is not installed"]}
    started = time.monotonic()
    timeout_s = deadline - started
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        env=environment, start_new_session=True,
    ) as process:  # fmt: skip
        try:
            output = process.communicate(timeout=timeout_s)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nstopped after {timeout_s:.0f} s"
    nothing_ran = "pytest" in command and "--setup-plan" not in command and " passed" not in output
    passed = process.returncode == 0 and not nothing_ran
    lines = output.splitlines()[-1 if passed else -60 :]
    return {"passed": passed, "seconds": time.monotonic() - started, "output": lines}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="under the emulator, with no sanitizer"
    )
    parser.add_argument("--quick", action="store_true", help="no build, and few tests: for CI")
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
            "RAYTOK_COMPILE_CACHE_DIR": os.getenv("RAYTOK_COMPILE_CACHE_DIR", scratch),
            "RAYTOK_CUDA_EMULATOR": str(int(arguments.rehearse)),
        }
        plan = list(stages(arguments, benchmark_file, scratch))
        for index, (share, steps) in enumerate(plan):
            # A stage may overrun its share by half; what it leaves unused goes to the later ones.
            fraction = min(1.5 * share / sum(later for later, _ in plan[index:]), 1)
            until = time.monotonic() + fraction * (deadline - time.monotonic())
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
                names = {threads.submit(run, steps[n], until, environment): n for n in steps}
                for done in as_completed(names):
                    results["steps"][names[done]] = outcome = done.result()
                    verdict = "passed" if outcome["passed"] else "FAILED"
                    print(f"{names[done]}: {verdict}", file=sys.stderr)
                    if benchmark_file.exists():
                        results["benchmark"] = json.loads(benchmark_file.read_text())
                    arguments.json.write_text(json.dumps(results))  # the machine may be taken away
    benchmark_file.unlink(missing_ok=True)
    harness.report(results, arguments.json)
    sys.exit(not all(step["passed"] for step in results["steps"].values()))


if __name__ == "__main__":
    main()
