"""What the service refuses before it starts anything, and how it words what Prefect will show."""

import base64
import os
import socket
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stainops.errors import SetupError
from stainops.flows.credentials import refuse_credentials
from stainops.flows.reporting import escape_markdown
from stainops.flows.service import flow_parameters
from stainops.settings import Settings
from tests.flows.service import PROJECT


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
            flow_parameters(source, dest, Settings(table=table))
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


def test_relative_paths_are_fixed_when_the_service_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert flow_parameters("in", "out", Settings())["dest"] == str(tmp_path / "out")


@given(
    st.lists(st.sampled_from([*"ab1 ._-+*`[]()<>!#&;\\|~@/:", "www.", "http://", "&lt;", "1. "]), min_size=1)
)
@example(["![x](http://a.b/c.png).svs"])
@example(["__a__/<b>.svs"])
def test_any_name_stays_text_under_a_markdown_parser(parts):
    name = f"{''.join(parts)}x"
    _, inline, _ = MarkdownIt("commonmark").enable("strikethrough").parse(escape_markdown(name))
    [token] = inline.children
    assert token.type in ("text", "code_inline")
    assert token.content == name


def test_an_ordinary_name_is_left_as_it_is():
    assert escape_markdown("st_olav/TCGA-A1 (2).svs") == "st_olav/TCGA-A1 (2).svs"
