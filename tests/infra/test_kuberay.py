"""The KubeRay manifest. Schema validators pass a RayCluster unchecked, so it is checked in parts."""

import tomllib

import kubernetes_validate
import pytest
import yaml

KUBERNETES = "1.30"


@pytest.fixture
def manifest(project):
    documents = yaml.safe_load_all((project / "infra/kuberay.yaml").read_text())
    return {document["kind"]: document for document in documents}


@pytest.fixture
def cluster(manifest):
    return manifest["RayCluster"]["spec"]


@pytest.fixture
def groups(cluster):
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


@pytest.fixture
def driver(manifest):
    return manifest["Deployment"]["spec"]["template"]


def container(template):
    (only,) = template["spec"]["containers"]
    return only


def as_pod(template):
    return {"apiVersion": "v1", "kind": "Pod", **template}


def as_arguments(parameters):
    """As KubeRay writes them: "true" makes a flag, except of the one option here that takes a boolean."""
    return [
        f"--{name}" if value == "true" and name != "include-dashboard" else f"--{name}={value}"
        for name, value in parameters.items()
    ]


def test_objects_and_pod_templates_fit_the_strict_kubernetes_schemas(manifest, groups):
    pods = [as_pod(group["template"]) for group in groups]
    for resource in [manifest["Deployment"], manifest["NetworkPolicy"], *pods]:
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)
    container(pods[0])["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="livenesProbe"):
        kubernetes_validate.validate(pods[0], KUBERNETES, strict=True)


def test_rays_autoscaler_reads_a_cluster_that_scales_from_nothing(manifest, cluster):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    manifest["RayCluster"]["metadata"]["namespace"] = "default"
    config = _derive_autoscaling_config_from_ray_cr(manifest["RayCluster"])
    head, workers = config["available_node_types"].values()
    assert cluster["enableInTreeAutoscaling"] is True
    assert head["resources"]["CPU"] == workers["min_workers"] == 0
    assert workers["resources"]["CPU"] * workers["max_workers"] == 64
    assert config["idle_timeout_minutes"] == 2


def test_ray_takes_the_start_parameters_and_listens_where_it_is_probed(groups, parse_ray_start):
    head, worker = (parse_ray_start(as_arguments(group["rayStartParams"])) for group in groups)
    for group, port in zip(groups, [head["port"] or 6379, worker["node_manager_port"]], strict=True):
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container(group["template"])[probe]["tcpSocket"]["port"] == port
    with pytest.raises(Exception, match="No such option"):
        parse_ray_start(as_arguments({"num-cpu": "1"}))


def test_the_versions_are_those_of_the_lock_file(project, cluster, groups, driver):
    packages = tomllib.loads((project / "uv.lock").read_text())["package"]
    locked = {package["name"]: package["version"] for package in packages}
    assert cluster["rayVersion"] == locked["ray"]
    images = {container(template)["image"] for template in [driver, *(group["template"] for group in groups)]}
    assert images == {f"stainops:{locked['stainops']}"}


def test_the_driver_finds_the_head_and_has_its_token(manifest, cluster, driver, parse_serve):
    options = parse_serve(container(driver)["command"] + container(driver)["args"])
    assert options["address"] == f"{manifest['RayCluster']['metadata']['name']}-head-svc:6379"
    variables = {variable["name"]: variable for variable in container(driver)["env"]}
    assert variables["RAY_AUTH_MODE"]["value"] == cluster["authOptions"]["mode"] == "token"
    secret = {"name": cluster["authOptions"]["secretName"], "key": "auth_token"}
    assert variables["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"] == secret


def test_every_pod_is_unprivileged_and_inside_the_network_policy(manifest, groups, driver):
    policy = manifest["NetworkPolicy"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    for template in [driver, *(group["template"] for group in groups)]:
        assert policy["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        assert template["spec"]["securityContext"]["runAsNonRoot"] is True
        assert container(template)["securityContext"]["allowPrivilegeEscalation"] is False
