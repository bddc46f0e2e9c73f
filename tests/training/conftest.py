from tests.support.cohort import archive, built, dest, source

__all__ = ["archive", "built", "dest", "source"]
