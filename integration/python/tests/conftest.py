"""`make test-python` runs these, with the binary, its state folder, its policy and a tier in $STOCKADE."""

import pytest
from stockade import Sandbox


@pytest.fixture(scope="module")
def box():
    with Sandbox() as sandbox:
        yield sandbox
