"""A card is lent for minutes, so the proof must not break on anything but the card."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.assets import ROOT, folder, shared

ON_THE_MACHINE = {"raytok", "cupy-cuda12x", "cuda-pathfinder", "nanobind", "typer", "rich"}
HIDE = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
def hiding(cls, name, *others):
    found = find(name, *others)
    return None if name in {} and "/ray/" not in str(found) else found  # Ray brings a few itself
PathFinder.find_spec = classmethod(hiding)
"""


def with_requirements(name):
    yield canonicalize_name(name)
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from with_requirements(requirement.name)


def modules_that_do_not_travel():
    script = (ROOT / "benchmarks/gpu.sh").read_text().replace("\\\n", " ")
    names = re.findall(r'(?<= )"?([a-z][\w-]*)', re.search(r'fetch "\$site"( \w.*)', script)[1])
    there = {"ray", *ON_THE_MACHINE, *(each for name in names for each in with_requirements(name))}
    return [
        module
        for module, owners in metadata.packages_distributions().items()
        if module.isidentifier() and module[0] != "_" and module not in ("tests", "benchmarks")
        if there.isdisjoint(map(canonicalize_name, owners))
    ]


@pytest.mark.slow
def test_the_proof_is_rehearsed_with_only_the_packages_that_travel(tmp_path):
    hidden = modules_that_do_not_travel()
    assert "transformers" in hidden
    (tmp_path / "sitecustomize.py").write_text(HIDE.format(hidden))
    command = [sys.executable, "-m", "benchmarks.prove_gpu", "--rehearse", "--quick"]
    command += ["--tokenizer", folder("smollm2"), "--corpus", shared("corpus")]
    variables = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["PYTEST_PLUGINS"] = "pytest_timeout"
    subprocess.run(
        [*command, "--json", tmp_path / "gpu.json"], cwd=ROOT, env=os.environ | variables
    )
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert {name: step for name, step in results["steps"].items() if not step["passed"]} == {}
    assert results["benchmark"]["work per byte"] and "selections" in results["steps"]
