"""The compose stack, as `docker-compose config` resolves it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

SECRETS = {
    name: f"<{name}>" for name in ("S3_ACCESS_KEY", "S3_SECRET_KEY", "PREFECT_PASSWORD", "RAY_AUTH_TOKEN")
}


@pytest.fixture(scope="module")
def resolve(project):
    if not (compose := os.environ.get("STAINOPS_TEST_COMPOSE")):
        pytest.skip("needs docker-compose: set STAINOPS_TEST_COMPOSE")
    files = ["--file", project / "infra/compose.yaml", "--env-file", project / "infra/.env.example"]
    command = [compose, *files, "config", "--format", "json"]
    return lambda variables: subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services(resolve):
    result = resolve(SECRETS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(resolve, missing):
    result = resolve({name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0
    assert missing in result.stderr


def test_each_secret_goes_only_where_it_is_needed(services):
    def holders(secret):
        return {name for name, service in services.items() if SECRETS[secret] in json.dumps(service)}

    assert holders("S3_SECRET_KEY") == {"s3", "prefect-worker"}
    assert holders("PREFECT_PASSWORD") == {"prefect-server", "prefect-worker"}
    assert holders("RAY_AUTH_TOKEN") == {"ray-head", "ray-worker", "prefect-worker"}
    assert {services[name]["environment"]["RAY_AUTH_MODE"] for name in holders("RAY_AUTH_TOKEN")} == {"token"}


def test_only_the_store_and_prefect_are_published_and_only_on_loopback(services):
    published = {(name, port["host_ip"]) for name in services for port in services[name].get("ports", ())}
    assert published == {("s3", "127.0.0.1"), ("prefect-server", "127.0.0.1")}


def test_every_service_is_built_from_a_file_that_exists_and_has_no_capabilities(services):
    for service in services.values():
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        assert service["cap_drop"] == ["ALL"]


def test_the_commands_parse_and_agree_on_where_the_head_is(services, parse_ray_start, parse_serve):
    head, worker = (parse_ray_start(services[name]["command"][2:]) for name in ("ray-head", "ray-worker"))
    driver = parse_serve(services["prefect-worker"]["command"])
    assert worker["address"] == driver["address"] == f"ray-head:{head['port']}"
    assert (head["head"], head["block"], worker["block"]) == (True, True, True)
    assert driver["cron"] == "0 2 * * *"
