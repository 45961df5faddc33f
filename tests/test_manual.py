"""What the README, the examples and the docstrings show must run."""

import doctest
import json
import re
import shlex
import subprocess
import sys

import pytest

import raytok
from tests.assets import ROOT, expected, folder
from tests.datasets.jobs import read_ids

README = (ROOT / "README.md").read_text()


def test_the_readmes_main_command_gives_the_reference_ids(tmp_path):
    arguments = shlex.split(re.search(r"^uv run raytok (encode .*)$", README, re.MULTILINE)[1])
    arguments[arguments.index("--output") + 1] = str(tmp_path)
    subprocess.run([sys.executable, "-m", "raytok", *arguments], cwd=ROOT, check=True)
    texts = [json.loads(line)["text"] for line in (ROOT / arguments[1]).read_text().splitlines()]
    assert read_ids(tmp_path) == expected(folder("gpt2"), texts)


def test_the_readmes_program_is_the_example_and_it_runs():
    example = ROOT / "examples" / "futures.py"
    assert re.search(r"```python\n(.*?)```", README, re.DOTALL)[1] in example.read_text()
    [ids] = expected(folder("gpt2"), ["High water at six."])
    output = subprocess.check_output([sys.executable, example], text=True)
    assert output == f"{ids} High water at six.\n"


@pytest.mark.parametrize("name", ["Pool", "Settings", "TokenBuffer", "TokenIds", "Tokenizer"])
def test_the_examples_in_docstrings_run(name):
    outcome = doctest.testmod(sys.modules[getattr(raytok, name).__module__])
    assert outcome.attempted and not outcome.failed


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
