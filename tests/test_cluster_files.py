"""The files in `cluster/`, against their schemas and against the commands that they call."""

import json
import re
import shlex
import tomllib
from importlib import resources

import jsonschema
import kubernetes_validate
import pytest
import typer
import yaml
from ray.autoscaler._private.util import prepare_config

from raytok import Settings
from raytok.cli import app
from tests.assets import ROOT

MANIFESTS = ["raycluster", "rayjob"]


def read(name):
    return yaml.safe_load((ROOT / "cluster" / f"{name}.yaml").read_text())


def strict(schema):
    """Kubernetes drops a field that it does not know. Here a misspelt one must fail."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" else {}
    inner = {key: strict(value) for key, value in schema.items()}
    return closed | inner if "properties" in schema else inner


def test_the_launcher_file_follows_rays_schema():
    config = prepare_config(read("launcher"))  # as `ray up` does before it validates
    schema = json.loads((resources.files("ray") / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert config["max_workers"] == len(config["provider"]["worker_ips"])


@pytest.mark.parametrize("name", MANIFESTS)
def test_every_pod_follows_the_kubernetes_schema(name):
    spec = read(name)["spec"]
    spec = spec.get("rayClusterSpec", spec)
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}} | group["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(pod | {"spek": {}}, "1.33", strict=True)


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_manifests_follow_kuberays_definitions(name, request):
    if not (definitions := request.config.getoption("--kuberay-crds")):
        pytest.skip("needs --kuberay-crds")
    definition = yaml.safe_load((definitions / f"ray.io_{name}s.yaml").read_text())
    [version] = [each for each in definition["spec"]["versions"] if each["name"] == "v1"]
    schema, manifest = version["schema"]["openAPIV3Schema"], read(name)
    jsonschema.validate(manifest, strict(schema))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest | {"spec": manifest["spec"] | {"typo": 1}}, strict(schema))


def test_the_jobs_command_and_variables_are_raytoks(monkeypatch):
    spec = read("rayjob")["spec"]
    _, command, *arguments = words = shlex.split(spec["entrypoint"])
    # Up to Ray 2.55, `ray job submit` hands these to a shell without their quotes.
    assert [word for word in words if shlex.quote(word) != word] == []
    context = typer.main.get_command(app).commands[command].make_context(command, arguments)
    assert context.params["add_eos"] is True
    for name, value in yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"].items():
        monkeypatch.setenv(name, value)
    assert Settings().spare_cpu_share == 0


def test_the_files_agree_with_the_project_about_ray_and_about_what_to_copy():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [least] = re.findall(r"\bray>=2\.(\d+)", " ".join(project["dependencies"]))
    [[pinned]] = {
        frozenset(re.findall(r'(?:rayVersion: "|ray\[default\]==)2\.(\d+)', path.read_text()))
        for path in (ROOT / "cluster").iterdir()
    }
    assert int(pinned) >= int(least)
    copies = re.findall(r"^COPY (.*) \S+$", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    needed = {"pyproject.toml", "raytok", project["readme"], *project["license-files"]}
    assert set(" ".join(copies).split()) == needed <= set(read("launcher")["file_mounts"].values())
