"""Turns on the loop IR's verifier, and keeps the run away from the user's cache and tuning log."""

import gc

import pytest

from tensorsched.lowering import pipeline

pipeline.VERIFY = True


def pytest_collection_finish():
    """Compiling makes many small objects, and each full collection would walk all the modules."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def temporary_user_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name in ("TENSORSCHED_LOG", "TENSORSCHED_DUMP"):
            patch.delenv(name, raising=False)
        yield
