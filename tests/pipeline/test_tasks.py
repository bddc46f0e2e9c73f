"""However a slide is cut into tasks, it gets the same bytes."""

import pytest

from stainops.pipeline import tasks
from stainops.pipeline.run import Run
from stainops.settings import Settings
from tests.support.archives import contents, put_long_slide

BLOCKS = 18 + 2 + 1  # The strip is long enough for three tiers.


def run_cut(source, dest, length, monkeypatch):
    """Run inline with tasks of `length` blocks, and return how many blocks each task wrote."""
    written, graph_of, apply_block = [], tasks.slide_graph, tasks.apply_block

    def counted(function):
        return lambda *arguments: written.append(0) or function(*arguments)

    def count_block(*arguments):
        written[-1] += 1
        return apply_block(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tasks, "slide_graph", lambda work, blocks, _: graph_of(work, blocks, length))
        patch.setattr(tasks, "apply_block", count_block)
        for name in ("_write_run", "_merge", "_write_slide"):
            patch.setattr(tasks, name, counted(getattr(tasks, name)))
        seen = []
        with Run(str(source), str(dest), Settings(engine="inline", outputs="normalized,tiff")) as run:
            run.discover()
            run.process(seen.append)
            assert run.summarize().succeeded
    assert seen[-1].blocks_written == seen[-1].blocks == BLOCKS
    return written


@pytest.mark.slow
def test_any_cut_writes_each_block_once_and_the_same_bytes(tmp_path, monkeypatch):
    source = put_long_slide(tmp_path / "in/a.tiff", 18)
    for length, count in {BLOCKS: 1, 17: 3, 5: 7}.items():
        written = run_cut(source, tmp_path / str(length), length, monkeypatch)
        assert (len(written), sum(written)) == (count, BLOCKS - 1)  # `finish_slide` writes the top block.
        assert max(written) <= length
        for folder in ("slides", "tiff"):
            assert contents(tmp_path / str(length), folder) == contents(tmp_path / str(BLOCKS), folder) != {}
