import pytest

from stainops.errors import counted


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((0, "slides", "[is|are] held"), "0 slides are held"),
        ((1, "new slides", "[has|have] lost [its|their] plan"), "1 new slide has lost its plan"),
        ((1, "patches"), "1 patch"),
        ((1, "classes"), "1 class"),
        ((1200, "tiles"), "1,200 tiles"),
        ((["[a|b]"], "files", "[is|are] gone"), "1 file ('[a|b]') is gone"),
    ],
)
def test_a_count_agrees_with_its_noun_and_verbs(arguments, text):
    assert counted(*arguments) == text
