"""What `python -m flows.serve` refuses, before it starts anything."""

import base64
import os
import socket
import subprocess
import sys

import pytest
from flows.credentials import refuse_credentials
from flows.deployments import PROJECT, configured
from hypothesis import given
from hypothesis import strategies as st

from stainops.errors import SetupError
from stainops.settings import Settings


def refusal(home, *arguments):
    result = subprocess.run(
        [sys.executable, "-m", "flows.serve", *arguments],
        cwd=PROJECT,
        env=os.environ | {"PREFECT_HOME": str(home)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 2
    assert not list(home.iterdir())
    (line,) = result.stderr.splitlines()
    return line


def test_a_password_in_an_option_is_refused_unrepeated(tmp_path):
    line = refusal(tmp_path, "in", "out", "--reference=s3://key:hunter2@slides/a.svs")
    assert "reference must not hold credentials" in line
    assert "hunter2" not in line


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in refusal(tmp_path, "in", "out", f"--port={port}")


@given(st.binary(min_size=30, max_size=30), st.integers(1, 39), st.sampled_from(["s3", "zip::s3", "sftp"]))
def test_an_aws_secret_is_found_wherever_its_slashes_fall(noise, slash, protocol):
    text = base64.b64encode(noise).decode()
    secret = f"w{text[:slash]}/{text[slash:]}"
    url = f"{protocol}://KEY:{secret}@slides/2024"
    for source, dest, table in [(url, "out", None), ("in", url, None), ("in", "out", url)]:
        with pytest.raises(SetupError, match="credentials") as error:
            configured(source, dest, Settings(table=table), None, None)
        assert secret not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "s3://slides/scans@40x/12:30 what?.svs",
        "http://127.0.0.1:9000/scans@40x/a.svs",
        "/data/me@lab/slides",
        "file:///data/me@lab",
        "ray-head:6379",
        r"(?P<centre>\w+)@(?:.*)",
    ],
)
def test_other_uses_of_the_same_characters_pass(text):
    refuse_credentials({"source": text})
    with pytest.raises(SetupError):
        refuse_credentials({"source": text, "settings": {"table": "s3://key:secret@tables/a.csv"}})


def test_a_path_is_never_taken_for_a_template():
    with pytest.raises(SetupError, match="template"):
        configured("s3://slides/{{ $AWS_SECRET_ACCESS_KEY }}", "out", Settings(), None, None)


def test_relative_paths_are_fixed_when_the_service_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for deployment in configured("in", "out", Settings(), None, None)["deployments"]:
        assert deployment["parameters"]["dest"] == str(tmp_path / "out")
