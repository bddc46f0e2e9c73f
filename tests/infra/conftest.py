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
    """The same for a whole `stainops serve` command."""
    import typer

    from stainops.cli import app

    def parse(command):
        assert command[:2] == ["stainops", "serve"]
        return typer.main.get_command(app).commands["serve"].make_context("serve", command[2:]).params

    return parse
