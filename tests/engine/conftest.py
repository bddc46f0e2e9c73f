import pytest

from stainops.engine import open_engine
from stainops.engine.cluster import connect
from stainops.settings import Computing


@pytest.fixture(scope="module")
def cluster():
    """An embedded Ray with two CPUs and two logical GPUs, which the engines of a module share."""
    with connect(None, cpus=2, gpus=2) as cluster:
        yield cluster


@pytest.fixture(params=["inline", pytest.param("ray", marks=pytest.mark.slow)])
def engine(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    with open_engine(Computing(engine=request.param)) as engine:
        yield engine
