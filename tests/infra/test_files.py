"""Each file of infra/ against its schema or linter, offline, and against what the product expects of it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from marin.executor.backends.capacity import DOMAIN_LABEL

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
KUBERNETES = "1.34"  # the first in which resource claims are stable


def lint(linter, *files):
    done = subprocess.run([Path(sys.executable).with_name(linter), *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def locked(path):
    return dict(re.findall(r"^(\S+)==(\S+)", path.read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def manifests():
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all((INFRA / "kuberay.yaml").read_text())}


@pytest.fixture(scope="module")
def groups(manifests):
    spec = manifests["RayCluster"]["spec"]
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


def test_the_scripts_pass_shellcheck():
    lint("shellcheck", INFRA / "slurm.sbatch", INFRA / "with_domain.sh", ROOT / "scripts/setup.sh")


def test_the_image_passes_hadolint():
    lint("hadolint", INFRA / "Dockerfile")


def test_the_image_has_the_tested_versions_and_cuda(manifests):
    tested, image = locked(ROOT / "requirements.lock"), locked(INFRA / "requirements.lock")
    assert {name: image[name] for name in image if tested.get(name, image[name]) != image[name]} == {}, "make lock"
    needed = re.search(r"^dependencies = \[(.*?)^]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    assert set(re.findall(r'^ +"([\w-]+)', needed[1], re.MULTILINE)) <= set(image), "make lock"
    assert image["jax-cuda13-plugin"] == image["jax"]
    assert manifests["RayCluster"]["spec"]["rayVersion"] == image["ray"]


def test_the_image_gets_all_of_the_package_and_no_file_that_holds_a_secret(tmp_path):
    everything, *exceptions = (
        line for line in (INFRA / "Dockerfile.dockerignore").read_text().splitlines() if not line.startswith("#")
    )
    assert everything == "*"

    def copied(root):
        return {file for pattern in exceptions for file in root.glob(pattern.removeprefix("!"))}

    files = (file for package in ("marin", "data_browser", "experiments") for file in (ROOT / package).rglob("*"))
    assert {file for file in files if file.is_file() and "__pycache__" not in file.parts} - copied(ROOT) == set()
    for folder in (".", "marin", "experiments/data", "infra"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name in (".env", ".netrc", "key.json", "id_rsa", "credentials"):
            (tmp_path / folder / name).touch()
    assert not copied(tmp_path)


@pytest.mark.slow
def test_kubernetes_accepts_the_built_in_objects_and_the_pods(manifests, groups):
    from kubernetes_validate import ValidationError, validate

    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]} for group in groups]
    for manifest in (manifests["ServiceAccount"], manifests["NetworkPolicy"], *pods):
        validate(manifest, KUBERNETES, strict=True)
    with pytest.raises(ValidationError):
        validate(pods[0] | {"spec": pods[0]["spec"] | {"tolerance": []}}, KUBERNETES, strict=True)


def test_the_data_steps_have_workers_without_gpus(groups):
    limits = {
        group["groupName"]: group["template"]["spec"]["containers"][0]["resources"]["limits"] for group in groups[1:]
    }
    assert {name: "nvidia.com/gpu" in each for name, each in limits.items()} == {"data": False, "gb200": True}


def test_kuberay_exposes_no_port(manifests, groups):
    cluster, policy = manifests["RayCluster"], manifests["NetworkPolicy"]["spec"]
    own_pods = {"matchLabels": {"ray.io/cluster": cluster["metadata"]["name"]}}
    assert (policy["podSelector"], policy["ingress"]) == (own_pods, [{"from": [{"podSelector": own_pods}]}])
    assert (groups[0]["serviceType"], groups[0]["enableIngress"]) == ("ClusterIP", False)
    assert not any(group["template"]["spec"].get("hostNetwork") for group in groups)
    assert cluster["spec"]["authOptions"] == {"mode": "token"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of Ray's own imports
def test_ray_knows_every_flag_that_it_is_started_with(groups):
    from ray.scripts.scripts import start

    gcp = yaml.safe_load((INFRA / "gcp.yaml").read_text())
    flags = re.findall(r"--[a-z-]+", " ".join(gcp["head_start_ray_commands"] + gcp["worker_start_ray_commands"]))
    flags += [f"--{name}" for group in groups for name in group["rayStartParams"]]
    assert set(flags) <= {flag for option in start.params for flag in option.opts}


@pytest.mark.slow
def test_ray_accepts_the_gcp_cluster_and_no_machine_is_public():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((INFRA / "gcp.yaml").read_text()))  # with Ray's defaults, as `ray up` does
    validate_config(config)
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []
    assert (config["provider"]["use_internal_ips"], config["auth_mode"]) == (True, "token")
    for machine in config["available_node_types"].values():
        (interface,) = machine["node_config"]["networkInterfaces"]
        assert "accessConfigs" not in interface


@pytest.mark.parametrize(
    ("cluster", "clique", "labels"),
    [
        ("61248eac-4785", "20663", [f"--labels={DOMAIN_LABEL}=61248eac-4785.20663"]),
        ("00000000-0000", "0", []),
        ("N/A", "N/A", []),
    ],
)
def test_a_node_is_labelled_with_its_nvlink_domain_if_it_has_one(tmp_path, cluster, clique, labels):
    fabric = f"    Fabric\n        CliqueId     : {clique}\n        ClusterUUID  : {cluster}\n"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{fabric * 4}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output([INFRA / "with_domain.sh", "echo", "start"], env=environment, text=True)
    assert printed.split() == ["start", *labels]
