"""If one of these fails after an upgrade of Ray, mend `raytok/pool/ray_compat.py`."""

import os
import re
from pydoc import locate

import pytest
import ray
from ray._private import ray_constants, services

from raytok.pool import ray_compat
from tests.assets import ROOT

USED = [
    "ray._private.node.Node.start_api_server",
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
    "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "ray._private.services.canonicalize_bootstrap_address",
    "ray._private.state.available_resources_per_node",
    "ray._private.state.total_resources_per_node",
    "ray._private.worker.global_worker.original_visible_accelerator_ids",
    "ray.experimental.internal_kv._internal_kv_del",
    "ray.experimental.internal_kv._internal_kv_get",
    "ray.experimental.internal_kv._internal_kv_put",
]


@pytest.mark.parametrize("name", USED)
def test_ray_still_has_what_we_use(name):
    assert locate(name) is not None, f"Ray {ray.__version__} has moved {name}; see ray_compat.py"


def test_no_other_file_uses_rays_internals_or_mocks():
    internal = re.compile(r"\bray\._\w|\bray\.experimental|unittest")
    users = [file.name for file in ROOT.glob("raytok/**/*.py") if internal.search(file.read_text())]
    assert users == ["ray_compat.py"]


def test_a_private_ray_would_listen_on_loopback_whatever_the_environment_says(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "outward")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with ray_compat.private_defaults():
        assert services.get_node_ip_address() == "127.0.0.1"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert services.get_node_ip_address() == "outward"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "1"
