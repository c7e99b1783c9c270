"""Inspect's own checks. Some add users, so the policy has a contained root."""

import pytest
import pytest_asyncio
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox.self_check import *
from stockade import Sandbox
from stockade.inspect import Config, StockadeEnvironment


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def environments():
    # Root could read the files that the checks make unreadable.
    made = await StockadeEnvironment.sample_init("checks", Config(user="4000", workdir="/tmp"), {})
    # adduser needs these, and a sandbox of the host's programs has an /etc of its own.
    await made["default"].exec(["mkdir", "/etc/skel"], user="root")
    rules = "auth sufficient pam_rootok.so\naccount required pam_permit.so\n"
    await made["default"].write_file("/etc/pam.d/other", rules, user="root")
    yield made
    await StockadeEnvironment.sample_cleanup("checks", None, made, False)


@pytest.fixture
def sandbox_env(environments):
    return environments["default"]


def test_an_eval_finds_the_provider_and_its_file(tmp_path):
    @solver
    def look():
        async def solve(state, generate):
            state.metadata["seen"] = (await sandbox().exec(["sh", "-c", "cat given; pwd"])).stdout
            state.metadata["name"] = sandbox().as_type(StockadeEnvironment).sandbox.name
            return state

        return solve

    (tmp_path / "stockade.toml").write_text('workdir = "/var/tmp"')
    samples = [Sample(input="", files={"given": "data:text/plain;base64,aW4g"})]
    task = Task(dataset=samples, solver=look(), sandbox=("stockade", str(tmp_path / "stockade.toml")))
    (log,) = eval(task, model="mockllm/model", log_dir=str(tmp_path), display="none")
    assert log.samples[0].metadata["seen"] == "in /var/tmp\n"
    with pytest.raises(Exception, match="no sandbox"):
        Sandbox.connect(log.samples[0].metadata["name"])
