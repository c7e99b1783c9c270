import asyncio
import queue
import signal
import subprocess
import sys

import pytest
from stockade import AsyncSandbox, NotFound


def after(gate):
    return f"until [ -e /tmp/{gate} ]; do sleep 0.02; done"


def test_a_job_works_from_another_process(box):
    script = "import sys, stockade; print(stockade.Sandbox.connect(sys.argv[1]).spawn(sys.argv[2], env={'A': 'up'}).id)"
    command = f"echo $A; {after('crash')}; echo crashed >&2; exit 3"
    job = box.job(subprocess.check_output([sys.executable, "-c", script, box.name, command], text=True).strip())
    assert (job.poll(), job.command()[-1], box.jobs()[-1].id) == (None, command, job.id)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.01)
    assert job.logs(follow=True, on_output=lambda _: box.write("/tmp/crash", "")) == "up\ncrashed\n"
    assert (job.wait(timeout=0).ended, job.wait().exit_status, job.wait().ok) == ("exited", 3, False)
    job.kill()
    with pytest.raises(NotFound):
        box.job("999")
    with pytest.raises(TypeError):
        box.spawn("cat", stdin="text")


def test_a_job_can_be_killed_and_can_write_more_than_is_kept(box):
    job = box.spawn(["sleep", "600"])
    job.kill(signal.SIGKILL)
    assert job.wait().signal == 9
    flood = box.spawn("head -c 11M /dev/zero; echo end")
    flood.wait()
    assert flood.logs_bytes() == bytes((10 << 20) - 4) + b"end\n"


def test_a_result_names_the_job_of_what_was_left_running(box):
    assert box.run("true").job is None
    job = box.job(box.run(f"({after('late')}; echo late) &").job)
    box.write("/tmp/late", "")
    assert (job.wait().ok, job.logs()) == (True, "late\n")


@pytest.mark.filterwarnings("error")
def test_a_shell_keeps_its_state(box):
    with box.shell() as shell:
        assert shell.run("cd /tmp; read A", stdin="kept\n").ok
        assert shell.run("sleep 600", timeout=0.1).ended == "timeout"
        assert box.shell(shell.name).run("echo $PWD $A").stdout == "/tmp kept\n"
        with pytest.warns(RuntimeWarning, match="has ended"):
            assert shell.run("exit 2").shell_ended
        with pytest.warns(RuntimeWarning, match="had ended"):
            assert shell.run("true").shell_lost
    assert "bash" not in box.run("cat /proc/[0-9]*/comm").stdout.split()


def test_a_command_can_have_a_terminal(box):
    pieces = queue.Queue()
    script = 'test -t 0 && stty size; until [ "$(stty size)" = "30 100" ]; do sleep 0.02; done; read A; echo got $A'
    command = box.start(script, tty=True, on_stdout=pieces.put)
    pieces.get()
    command.resize(30, 100)
    command.write("typed\n")
    assert command.wait().stdout.split() == ["24", "80", "typed", "got", "typed"]
    assert box.start("stty size", tty=(5, 7)).wait().stdout.split() == ["5", "7"]
    with pytest.raises(ValueError, match="rows"):
        command.resize(-1, 80)
    with pytest.raises(ValueError, match="no terminal"):
        box.start("true").resize(1, 1)


def test_asyncio_has_jobs_and_shells(box):
    async def main():
        other = await AsyncSandbox.connect(box.name)
        job, heard = await other.spawn("echo ready; exec sleep 600"), asyncio.Queue()
        following = asyncio.create_task(job.logs(follow=True, on_output=heard.put))
        assert await heard.get() == "ready\n"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job.wait(), 0.01)
        assert (await job.poll(), (await other.jobs())[-1].id) == (None, job.id)
        await (await other.job(job.id)).kill()
        assert ((await job.wait()).status, await following) == (143, "ready\n")
        async with other.shell() as shell:
            await shell.run("A=kept")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(shell.run("sleep 600"), 0.1)
            assert (await shell.run("echo $A")).stdout == "kept\n"
        assert (await (await other.start("stty size", tty=(5, 7))).wait()).stdout.split() == ["5", "7"]

    asyncio.run(main())
