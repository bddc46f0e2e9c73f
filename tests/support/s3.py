"""A real S3 server for the tests: moto's, or MinIO if STAINOPS_TEST_MINIO names its executable."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import boto3
import botocore.config
import botocore.exceptions

KEY, SECRET = "stainops-test-key", "stainops-test-secret"
MINIO = os.environ.get("STAINOPS_TEST_MINIO")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class S3Server:
    port: int
    key: str = KEY
    secret: str = SECRET

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }

    def client(self):
        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            region_name="us-east-1",
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def new_bucket(self):
        """The s3:// URL of a new, empty bucket."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    def make_public(self, name):
        head = [] if MINIO else ["s3:HeadObject"]  # moto's invention; in S3, GetObject covers HEAD
        reading = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket", *head],
            "Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"],
        }
        policy = {"Version": "2012-10-17", "Statement": [reading]}
        self.client().put_bucket_policy(Bucket=name, Policy=json.dumps(policy))

    def upload(self, folder, url):
        """Copy every file under a local folder to an s3:// prefix."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        client = self.client()
        for path in folder.rglob("*"):
            if path.is_file():
                key = f"{prefix}/{path.relative_to(folder)}".lstrip("/")
                client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())


@contextmanager
def s3_server(folder, key=KEY, secret=SECRET, minio=MINIO):
    server = S3Server(free_port(), key, secret)
    if minio:
        command = [minio, "server", str(folder), "--address", f"127.0.0.1:{server.port}"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)]
    settings = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    process = subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        _wait_for(server)
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_for(server):
    client = server.client()
    for _ in range(600):
        try:
            return client.list_buckets()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            time.sleep(0.1)
    raise TimeoutError("the S3 server did not start")
