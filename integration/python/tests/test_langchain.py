"""LangChain's own checks."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from stockade import Sandbox
from stockade.langchain import StockadeBackend

# These check deepagents' own `BaseSandbox`, which has changed since they were written.
ABSOLUTE = "deepagents' glob gives absolute paths, and the check expects relative ones"
OUTDATED = {
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
    "test_glob_with_directories": "deepagents' glob leaves folders out",
    "test_write_existing_file_fails": "deepagents' write replaces a file",
}


@pytest.fixture(autouse=True)
def expect_outdated_checks_to_fail(request):
    if reason := OUTDATED.get(request.node.name):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


class TestStockade(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox(env={"PATH": "/usr/bin:/work"}) as box:
            assert box.run("ln -s /usr/bin/python3 python").ok
            yield StockadeBackend(box)
