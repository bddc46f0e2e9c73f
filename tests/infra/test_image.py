"""What goes into the image. The build context is worked out by Docker's own Python client."""

import re
import subprocess

import pytest
from docker.utils.build import exclude_paths


@pytest.fixture(scope="module")
def context_of(project):
    lines = (project / ".dockerignore").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    return lambda root: {path for path in exclude_paths(str(root), list(patterns)) if (root / path).is_file()}


def instructions(dockerfile, name):
    lines = (line.split() for line in dockerfile.read_text().splitlines())
    return [words[1:] for words in lines if words[:1] == [name]]


def test_the_context_has_the_whole_package_and_all_that_is_copied(project, context_of):
    copied = [
        path
        for words in instructions(project / "Dockerfile", "COPY")
        if not words[0].startswith("--from")
        for path in words[:-1]
    ]
    assert {"stainops", "flows", "uv.lock"} <= set(copied)
    files = [file for path in copied for file in list((project / path).rglob("*")) or [project / path]]
    needed = {
        str(file.relative_to(project))
        for file in files
        if not file.is_dir() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }
    assert needed - context_of(project) == set()


def test_no_slide_dataset_or_secret_enters_the_context(context_of, tmp_path):
    private = [
        ".env",
        "infra/.env",
        "flows/.env",
        "a.svs",
        "out/dataset.json",
        ".git/config",
    ]
    for name in [*private, "stainops/api.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert context_of(tmp_path) == {"stainops/api.py"}


@pytest.mark.parametrize("extras", ["", "czi", "azure embed gcs"])
def test_a_build_argument_chooses_the_extras(project, extras):
    assert ['EXTRAS="czi"'] in instructions(project / "Dockerfile", "ARG")
    steps = [words for words in instructions(project / "Dockerfile", "RUN") if words[:2] == ["uv", "sync"]]
    assert len(steps) == 2
    for words in steps:
        expanded = subprocess.check_output(
            ["/bin/sh", "-c", " ".join(["echo", *words])], env={"EXTRAS": extras}
        )
        assert re.findall(r"--extra\W(\S*)", expanded.decode()) == extras.split()


@pytest.mark.parametrize("name", ["Dockerfile", "infra/s3.Dockerfile"])
def test_the_user_is_a_number_so_that_kubernetes_can_tell_it_is_not_root(project, name):
    ((user,),) = instructions(project / name, "USER")
    assert int(user) > 0
