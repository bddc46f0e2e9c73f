"""Emulators of Google's and Azure's storage, on loopback. The clients are kept from every other address."""

import base64
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import fsspec
import pytest

from tests.support.s3 import free_port

AZURITE = os.environ.get("STAINOPS_TEST_AZURITE")
ACCOUNT, KEY = "stainops", base64.b64encode(b"stainops-test-key").decode()


@contextmanager
def google():
    """Yields the URL of a bucket."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", port]
    with (
        _serving([*command, "--default-bucket", "slides", "-qM"], port),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        patch.setenv("NO_GCE_CHECK", "true")
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield "gs://slides"


@contextmanager
def azure(folder):
    """Yields the URL of a container."""
    if not AZURITE:
        pytest.skip("needs Azurite: set STAINOPS_TEST_AZURITE to its azurite-blob program")
    port = free_port()
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", port, "--location", folder]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with _serving(command, port, AZURITE_ACCOUNTS=f"{ACCOUNT}:{KEY}"), pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "AZURE_STORAGE_CONNECTION_STRING",
            f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT}",
        )
        fsspec.filesystem("az", skip_instance_cache=True).mkdir("slides")
        yield "az://slides"


@contextmanager
def _serving(command, port, **settings):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | settings, **quiet) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            assert process.poll() is None, f"{command[0]} did not start"
            yield
        finally:
            process.kill()
