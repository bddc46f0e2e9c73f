from itertools import count

import pytest


@pytest.fixture
def csv(tmp_path):
    """A function that writes its lines to a new file."""
    numbers = count()

    def write(*lines):
        (file := tmp_path / f"{next(numbers)}.csv").write_text("\n".join(lines) + "\n")
        return file

    return write
