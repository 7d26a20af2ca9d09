"""What the GPU tests need from outside. They skip without it, but in CI they fail."""

import os

import pytest


@pytest.fixture(scope="session")
def need():
    def need(found, reason):
        if not found:
            (pytest.fail if os.environ.get("TENSORSCHED_REQUIRE_TOOLS") else pytest.skip)(reason)

    return need
