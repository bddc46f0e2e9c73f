import json
import os
import pickle
import sys
from itertools import chain

import pytest

from stainops.engine import open_engine
from stainops.errors import SetupError, StorageError
from stainops.settings import Computing
from stainops.storage import Location
from stainops.storage.s3.connection import connect, current_keys


def signing_keys(location):
    return current_keys(connect(location.access))


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Call it to write the profile that AWS_PROFILE names."""

    def write(**settings):
        file = tmp_path / "credentials"
        moment = file.stat().st_mtime + 1 if file.exists() else 0
        file.write_text("\n".join([f"[{name}]", *(f"{key} = {value}" for key, value in settings.items())]))
        os.utime(file, (moment, moment))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        monkeypatch.setenv("AWS_PROFILE", name)

    name = tmp_path.name
    return write


def temporary(token):
    return {"aws_access_key_id": "key", "aws_secret_access_key": "hunter2", "aws_session_token": token}


def test_each_role_has_its_own_keys_and_none_is_printed_or_pickled(monkeypatch):
    for name, value in temporary("shared-token").items():
        monkeypatch.setenv(name.upper(), value)
    monkeypatch.setenv("STAINOPS_DEST_ACCESS_KEY_ID", "dest-key")
    monkeypatch.setenv("STAINOPS_DEST_SECRET_ACCESS_KEY", "hunter2\n")
    places = Location.parse("s3://a/b"), Location.parse("s3://a/c", "dest")
    assert "hunter2" not in f"{places} {places[1].access} {pickle.dumps(places)}"
    source, dest = pickle.loads(pickle.dumps(places))
    assert source.access.keys == ("key", "hunter2", "shared-token")
    assert dest.access.keys == ("dest-key", "hunter2", None)


@pytest.mark.parametrize(
    "endpoint", ["me:hunter2@host:9000", "http://me:hunter2@host", "http://me:a/hunter2@host"]
)
def test_a_login_in_an_endpoint_is_refused_unrepeated(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with pytest.raises(SetupError, match="endpoint must look like") as refusal:
        Location.parse("s3://a/b")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "endpoint"),
    [
        ("HTTPS://Store.example:443/", "store.example"),
        ("http://localhost:9000", "127.0.0.1:9000"),
        ("https://s3.eu-west-1.amazonaws.com", None),
    ],
)
def test_a_store_has_one_name(monkeypatch, url, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    assert Location.parse("s3://a/b").endpoint == endpoint  # which makes no request


def test_an_unknown_profile_is_named(monkeypatch, deaf):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{deaf}")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    with pytest.raises(SetupError, match="no AWS profile 'lab'"):
        Location.parse("s3://a/b").read()


def test_a_token_that_a_login_tool_renews_is_taken_up(profile):
    profile(**temporary("first"))
    file = Location.parse("s3://a/b")
    assert signing_keys(file).token == "first"
    profile(**temporary("second"))
    assert signing_keys(file).token == "second"


def test_keys_that_expire_are_fetched_again(profile, tmp_path):
    def issue(token, expiry):
        keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": token}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": f"{expiry}-01-01T00:00:00Z"}))

    issue("first", 2001)
    profile(credential_process=f"cat {tmp_path / 'keys'}")
    file = Location.parse("s3://a/b")
    with pytest.raises(StorageError, match="cannot get or renew"):
        signing_keys(file)
    issue("second", 2999)
    assert signing_keys(file).token == "second"


def on_a_worker(location):
    return location.endpoint, signing_keys(location).token


@pytest.mark.slow
def test_a_worker_that_lacks_the_profile_gets_the_drivers_store_and_newest_keys(profile, deaf):
    with open_engine(Computing(workers=1, task_timeout=60), remote=True) as engine:
        import ray.cloudpickle

        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        call = engine.actors(lambda: on_a_worker)
        for token in ("first", "second"):
            profile(**temporary(token), endpoint_url=f"http://{deaf}")  # only now, so no worker has it
            [(_, seen)] = chain(*engine.map(call, [Location.parse("s3://a/b")]))
            assert seen == (deaf, token)


def test_a_role_is_assumed_through_its_profile(profile, lax_bucket, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    profile()
    role = {"role_arn": "arn:aws:iam::123456789012:role/lab", "source_profile": os.environ["AWS_PROFILE"]}
    profile(**temporary("own"), **role, region="us-east-1")  # moto's endpoint serves STS too
    (file := Location.parse(f"{lax_bucket}/a")).write(b"x")
    assert signing_keys(file).token not in ("own", None)
