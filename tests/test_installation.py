"""What an installation must offer. `.ci/lowest` runs this with the oldest dependencies allowed."""

import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import stainops
from stainops.flows.service import SERVER_SETTINGS
from tests.support.archives import put_slide
from tests.support.commands import stainops as command


def test_importing_the_package_loads_no_engine():
    script = "import stainops, sys; stainops.fit; stainops.TileDataset; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "dask", "prefect", "torch"} & set(loaded)


def test_inline_a_run_never_imports_ray(tmp_path):
    source = put_slide(tmp_path / "a.tiff")
    run = command("run", source, tmp_path / "out", "--engine=inline", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "dask" in loaded
    assert not {"ray", "prefect", "torch"} & loaded


def test_what_the_engine_and_the_service_name_in_ray_and_prefect_exists(tmp_path):
    modules = [SERVER_SETTINGS["PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE"]]
    for package in ("engine", "flows"):
        found = pkgutil.iter_modules([f"{stainops.__path__[0]}/{package}"], f"stainops.{package}.")
        modules += [module.name for module in found]
    assert "stainops.engine.ray_internals" in modules
    script = f"import {', '.join(modules)}\nwith stainops.engine.ray_internals.loopback_only(): pass"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PREFECT_HOME": str(tmp_path)}, check=True
    )


def test_every_dependency_is_imported():
    source = "".join(path.read_text("utf-8") for path in Path(stainops.__path__[0]).rglob("*.py"))
    providers = metadata.packages_distributions()
    modules = re.findall(r"(?m)^\s*(?:from|import) (\w+)", source)
    used = {canonicalize_name(name) for module in modules for name in providers.get(module, [])}
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    required = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    assert required - used == {"openslide-bin"}  # the library that openslide-python loads


def test_a_run_with_nothing_to_do_imports_no_engine(tmp_path):
    arguments = "run", put_slide(tmp_path / "a.tiff"), tmp_path / "out", "--engine=inline", "--outputs=none"
    command(*arguments)
    run = command(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "pyarrow" in loaded
    assert not {"dask", "zarr", "jinja2", "openslide"} & loaded
