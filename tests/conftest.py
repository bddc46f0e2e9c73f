import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.proxy import proxy_to
from tests.support.s3 import s3_server

# The tests contact nothing outside this machine, and never use the developer's own accounts.
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "RAY_ADDRESS"))]:
    del os.environ[name]
os.environ |= {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}

settings.register_profile("stainops", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("stainops")


@pytest.fixture(scope="session")
def data():
    """The folder of real images."""
    if not (folder := os.environ.get("STAINOPS_TEST_DATA")):
        pytest.skip("needs real images: set STAINOPS_TEST_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def deaf():
    """The host:port of a socket of ours that refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("moto"), minio=None) as server:
        yield server


@pytest.fixture
def lax_bucket(moto, monkeypatch):
    """A bucket that, like AWS's and unlike MinIO's, takes keys that are no plain path."""
    for name, value in moto.environment.items():
        monkeypatch.setenv(name, value)
    return moto.new_bucket()


@pytest.fixture
def lax_proxy(moto, lax_bucket, monkeypatch):
    """A proxy before the lax bucket, whose server checks no signature, so that headers can be dropped."""
    with proxy_to(moto) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def bucket(s3, monkeypatch):
    """The s3:// URL of a new bucket, with the environment set to reach it."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return s3.new_bucket()


@pytest.fixture
def proxy(s3, bucket, monkeypatch):
    """Puts a proxy between stainops and the S3 server."""
    with proxy_to(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
