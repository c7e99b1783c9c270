"""Inspect's own checks. Some add users, so the policy has a contained root."""

import pytest
import pytest_asyncio
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, sandbox
from inspect_ai.util._sandbox.self_check import *
from pydantic import BaseModel
from stockade import Refused, Sandbox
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


def attempt(folder, own, override=None, of_sample=None):
    """Returns why the task was not scored, or None if it was."""
    ran = []

    @solver
    def note():
        async def solve(state, generate):
            ran.append(await sandbox().exec(["true"]))
            return state

        return solve

    task = Task(dataset=[Sample(input="", sandbox=of_sample)], solver=note(), sandbox=own)
    try:
        (log,) = eval(task, model="mockllm/model", sandbox=override, log_dir=str(folder / "logs"), display="none")
        why = log.error and log.error.message
    except Refused as error:
        why = str(error)
    assert bool(ran) == (why is None)
    return why


@pytest.mark.parametrize("name", ["Dockerfile", "compose.yaml", "docker-compose.yml"])
def test_a_docker_file_beside_the_task_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("")
    assert name in attempt(tmp_path, "docker", "stockade")
    assert name in attempt(tmp_path, "docker", ("stockade", Config(pids=99)))
    (tmp_path / "stockade.toml").write_text("pids = 99")
    assert name in attempt(tmp_path, "stockade")
    (tmp_path / "stockade.toml").write_text("host_programs = true")
    assert attempt(tmp_path, "stockade") is None


def test_a_docker_file_counts_in_the_tasks_folder_and_not_in_the_working_folder(tmp_path, monkeypatch):
    def error(folder, config):
        (folder / "job.py").write_text(
            "from inspect_ai import Task, task\nfrom inspect_ai.dataset import Sample\n"
            "@task\ndef job(): return Task([Sample(input='')], solver=[], sandbox='docker', name='other')"
        )
        path, logs = f"{folder.name}/job.py", str(tmp_path / "logs")
        (log,) = eval(path, model="mockllm/model", sandbox=("stockade", config), log_dir=logs, display="none")
        return log.error and log.error.message

    monkeypatch.chdir(tmp_path)
    built, plain = tmp_path / "built", tmp_path / "plain"
    built.mkdir()
    plain.mkdir()
    (built / "Dockerfile").write_text("")
    (tmp_path / "shared.toml").write_text("pids = 99")
    for config in [Config(pids=99), str(tmp_path / "shared.toml")]:
        assert "built/Dockerfile" in error(built, config)
    (tmp_path / "Dockerfile").write_text("")
    assert error(plain, Config(pids=99)) is None


def test_a_named_configuration_that_is_not_stockades_is_refused(tmp_path, monkeypatch):
    class Other(BaseModel, frozen=True):
        pass

    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.Dockerfile").write_text("# nothing")
    (tmp_path / "values.yaml").write_text("services: {}")
    docker, compose = ("docker", "task.Dockerfile"), ComposeConfig(services={"default": {"image": "example.com/a"}})
    assert "task.Dockerfile" in attempt(tmp_path, docker, "stockade")
    assert "task.Dockerfile" in attempt(tmp_path, "stockade", of_sample=docker)
    assert "task.Dockerfile" in attempt(tmp_path, ("stockade", "task.Dockerfile"))
    assert "task.Dockerfile" in attempt(tmp_path, docker, ("stockade", Config(pids=99)))
    assert attempt(tmp_path, docker, ("stockade", Config(host_programs=True))) is None
    assert "values.yaml" in attempt(tmp_path, ("local", "values.yaml"), "stockade")
    assert "ComposeConfig" in attempt(tmp_path, ("docker", compose), "stockade")
    assert "values.yaml is neither" in attempt(tmp_path, ("stockade", "values.yaml"))
    assert "Other is neither" in attempt(tmp_path, ("stockade", Other()))
