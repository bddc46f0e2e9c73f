import pytest


@pytest.fixture(scope="session")
def project(pytestconfig):
    return pytestconfig.rootpath


@pytest.fixture(scope="session")
def parse_ray_start():
    """The options that Ray's own parser finds in these arguments. Nothing is started."""
    from ray.scripts.scripts import start

    return lambda arguments: start.make_context("start", list(arguments)).params


@pytest.fixture(scope="session")
def parse_serve():
    """The same for a whole `python -m flows.serve` command."""
    import typer

    from flows.serve import app

    def parse(command):
        assert command[:3] == ["python", "-m", "flows.serve"]
        return typer.main.get_command(app).make_context("serve", command[3:]).params

    return parse
