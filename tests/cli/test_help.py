import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from stainops.cli import app

COMMANDS = get_command(app).commands


def help_of(*command):
    return CliRunner().invoke(app, [*command, "--help"], terminal_width=78).stdout


def test_each_command_has_one_whole_line_under_a_task():
    text = help_of()
    assert "..." not in text
    assert "Commands:" not in text
    lines = dict(re.findall(r"(?m)^  ([a-z]+)  +([A-Z].*\.)$", text))
    assert lines.keys() == COMMANDS.keys()
    assert re.search(r"Prepare for training:\n  tiles ", text)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_shown_once_and_no_list_is_long(name):
    text = help_of(name)
    options = [word for p in COMMANDS[name].params for word in p.opts if word.startswith("--")]
    assert sorted(re.findall(r"(?m)^  (--[\w-]+)", text)) == sorted([*options, "--help"])
    assert max(len(re.findall(r"(?m)^  --", section)) for section in text.split("\n\n")) <= 11
