import asyncio
import errno
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from stockade import AsyncSandbox, Entry, Error, NotFound, Pool, Refused, Sandbox


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def sleepers(box):
    return box.run("cat /proc/[0-9]*/comm").stdout.split().count("sleep")


def test_a_result_has_the_streams_and_the_ending(box):
    result = box.run("cat; echo $A $PWD >&2; exit 3", stdin=b"in\xff", env={"A": "-a=\nb"}, cwd="/tmp")
    assert (result.ended, result.exit_status, result.ok) == ("exited", 3, False)
    assert (result.stdout_bytes, result.stdout, result.stderr) == (b"in\xff", "in\ufffd", "-a= b /tmp\n")
    assert box.run(["echo", "--help;", "$A"]).stdout == "--help; $A\n"
    killed = box.run("kill -9 $$")
    assert (killed.ended, killed.exit_status, killed.signal, killed.status) == ("signaled", None, 9, 137)
    late = box.run("echo so far; sleep 600", timeout=2)
    assert (late.ended, late.stdout, late.stderr, late.status) == ("timeout", "so far\n", "", 124)
    assert box.run("true", stdin=bytes(8 << 20)).ok


def test_only_the_end_of_long_output_is_kept(box):
    result = box.run("seq 200000", max_output=7)
    assert (result.stdout, result.truncated) == ("200000\n", True)
    assert not box.run("seq 3").truncated


def test_output_is_streamed_and_input_can_follow_it(box):
    pieces = queue.Queue()
    command = box.start("echo ask; read word; echo $word >&2", keep_stdin=True, on_stdout=pieces.put)
    assert pieces.get(timeout=60) == "ask\n" and command.running
    with pytest.raises(TimeoutError):
        command.wait(0.1)
    command.write("answer\n")
    assert command.wait().stderr == command.wait().stderr == "answer\n"


def test_a_background_command_can_be_signalled_and_killed(box):
    command = box.start("trap 'echo told' USR1; echo ready; while :; do sleep 600 & wait; done")
    wait_until(lambda: command.stdout == "ready\n")
    command.send_signal(signal.SIGUSR1)
    wait_until(lambda: "told" in command.stdout)
    command.kill()
    assert (command.wait().ended, sleepers(box)) == ("timeout", 0)
    at_once = box.start("sleep 600")
    at_once.kill()
    assert at_once.wait().ended == "timeout"


def test_a_listeners_exception_ends_the_command(box):
    with pytest.raises(ZeroDivisionError):
        box.run("echo; sleep 600", on_stdout=lambda text: 1 / 0)
    assert sleepers(box) == 0


def test_a_command_ends_with_its_python_process(box):
    code = "import stockade, sys; stockade.Sandbox.connect(sys.argv[1]).start('sleep 600'); input()"
    with subprocess.Popen([sys.executable, "-c", code, box.name], stdin=subprocess.PIPE) as python:
        wait_until(lambda: sleepers(box) == 1)
        python.kill()
    wait_until(lambda: sleepers(box) == 0)


def test_files(box, tmp_path):
    box.write("-dir/a b", "text \u2713\r\n")
    assert box.read("/work/-dir/a b") == "text \u2713\r\n"
    assert box.list("-dir") == [Entry("a b", "file", 10)]
    box.get("-dir", tmp_path)
    box.put(tmp_path / "-dir", "/tmp/copy")
    assert box.run(["cat", "a b"], cwd="/tmp/copy").stdout_bytes == (tmp_path / "-dir/a b").read_bytes()
    for action, number in [
        (lambda: box.read("absent"), errno.ENOENT),
        (lambda: box.list("absent"), errno.ENOENT),
        (lambda: box.put(tmp_path / "absent", "there"), errno.ENOENT),
        (lambda: box.read("/tmp"), errno.EISDIR),
        (lambda: box.write("/tmp", ""), errno.EISDIR),
        (lambda: box.read("-dir/a b", max_size=9), errno.EFBIG),
        (lambda: box.write("/new", ""), errno.EACCES),
    ]:
        with pytest.raises(OSError) as caught:
            action()
        assert caught.value.errno == number


def test_a_refusal_has_the_fix(box):
    with pytest.raises(Refused, match="allowed_host_paths"):
        Sandbox(volumes=["/:/host"])
    with pytest.raises(Refused, match="--user root"):
        box.run("true", user="1")


def test_sandboxes_share_a_volume_on_which_no_lock_matters(tmp_path):
    tmp_path.chmod(0o777)
    volumes = [f"{tmp_path}:/out:nolock"]
    with Sandbox(volumes=volumes) as first, Sandbox(volumes=volumes) as second:
        assert first.run("echo shared >/out/note").ok
        assert second.run("grep shared /out/note").ok


def test_bad_input_is_an_error(box):
    for kind, action in [
        (TypeError, lambda: Sandbox(teir="untrusted")),
        (TypeError, lambda: box.run("true", time_out=1)),
        (ValueError, lambda: box.run("true", timeout=-1)),
        (ValueError, lambda: box.run("true", env={"A=B": ""})),
        (ValueError, lambda: box.run([])),
        (Error, lambda: Sandbox(memory="much")),
        (Error, lambda: Sandbox("--tier=trusted --", allow=["--help"])),
        (Error, lambda: Sandbox(runtime=["/absent"])),
        (NotFound, lambda: Sandbox.connect("absent")),
        (NotFound, lambda: Sandbox(pool="absent")),
    ]:
        with pytest.raises(kind):
            action()


def test_only_its_maker_deletes_it_on_leaving():
    with Sandbox(publish=[8000]) as box:
        with Sandbox.connect(box.name) as again:
            again.write("page", "served")
        server = box.start(["python3", "-u", "-m", "http.server", "--bind", "127.0.0.1", "8000"])
        wait_until(lambda: "Serving" in server.stdout)
        assert urllib.request.urlopen(f"http://127.0.0.1:{box.port(8000)}/page").read() == b"served"
    with pytest.raises(Error, match="deleted"):
        server.wait()
    with pytest.raises(NotFound):
        box.run("true")
    box.delete()


def test_variables_stay_off_the_hosts_command_lines():
    # The host's list has other tests' commands too, so what is looked for is this test's alone.
    name, value = f"NAME_{uuid.uuid4().hex}", uuid.uuid4().hex
    with Sandbox(env={"TOKEN": f" {value} # "}) as box:
        command = box.start(f'echo "$TOKEN|${name}"; sleep 600', env={name: f"{value} too"})
        wait_until(lambda: command.stdout == f" {value} # |{value} too\n")
        lines = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, check=True).stdout
        assert b" api\n" in lines and value.encode() not in lines


def test_no_call_puts_a_value_of_several_lines_on_a_command_line(monkeypatch):
    mark, started, popen = uuid.uuid4().hex, [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda words, **more: started.append(words) or popen(words, **more))
    value = f"-----BEGIN\n{mark}\r\n\udcff\r"
    # Another runtime gets a server of its own, so that its start is seen here.
    monkeypatch.setenv("STOCKADE", os.environ["STOCKADE"] + " --rootless=auto")
    arguments = ["-e", f"B={value}", f"-eC={value}", f"--env=D={value}"]
    with (
        Pool("lines", 1, env={"A": value}) as pool,
        pool.claim(env={"B": value}) as claimed,
        Sandbox(env={"A": value}, arguments=arguments) as box,
    ):
        assert claimed.run('printf %s "$A$B"').stdout_bytes == 2 * os.fsencode(value)
        assert box.run('printf %s "$A$B$C$D$E"', env={"E": value}).stdout_bytes == 5 * os.fsencode(value)
        assert started and mark not in repr(started)
        assert mark.encode() not in subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, check=True).stdout


def test_a_pool():
    with Pool("warm", 1, env={"A": "1"}) as pool:
        assert pool.ready() == 1
        with pool.claim("mine", env={"B": "2"}) as box:
            assert (box.name, box.run("echo $A $B").stdout) == ("mine", "1 2\n")
    with pytest.raises(NotFound):
        pool.ready()


def test_async_commands_run_side_by_side_and_can_be_cancelled():
    async def task():
        async with AsyncSandbox() as box:
            # None ends before all have started, and they are more than the loop's own pool has threads.
            meet = "mktemp -p /tmp/met >/dev/null; while [ $(ls /tmp/met | wc -l) -lt 8 ]; do sleep 0.5; done"
            await box.write("/tmp/met/.keep", "")
            assert all(it.ok for it in await asyncio.gather(*(box.run(meet, timeout=60) for _ in range(8))))

            heard = asyncio.Queue()
            slow = asyncio.create_task(box.run("echo ready; sleep 600", on_stdout=heard.put))
            assert await heard.get() == "ready\n"
            slow.cancel()
            with pytest.raises(asyncio.CancelledError):
                await slow
            again = await AsyncSandbox.connect(box.name)
            wait_until(lambda: sleepers(again.sync) == 0)
        with pytest.raises(NotFound):
            await again.list()

    asyncio.run(task())


def test_a_write_whose_caller_is_killed_leaves_the_old_file_or_the_whole_new_one(box):
    box.write("/tmp/cut", "old")
    # Python dies with half of the file sent.
    script = f"""
import os, stockade
from stockade._connection import Request
box, write = stockade.Sandbox.connect({box.name!r}), Request.write
def half(request, data):
    write(request, data[: 4 << 20])
    print(request.connection._process.pid, flush=True)
    os.kill(os.getpid(), 9)
Request.write = half
box.write("/tmp/cut", bytes(8 << 20))
"""
    server = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).stdout)
    wait_until(lambda: not os.path.exists(f"/proc/{server}/fd/0"))
    assert box.read_bytes("/tmp/cut") == b"old"


def test_a_get_that_skips_a_file_copies_the_rest_and_raises(box, tmp_path):
    assert box.run("mkdir /tmp/part; cd /tmp/part; echo kept | tee a z; chmod 0 a").ok
    with pytest.raises(PermissionError, match='skipped "a"'):
        box.get("/tmp/part", tmp_path)
    assert (tmp_path / "part/z").read_text() == "kept\n"


def test_output_that_follows_a_commands_end_arrives(box):
    assert box.run(["bash", "-c", "exec > >(tac); echo important"]).stdout == "important\n"


def server_of(box):
    return box.start("true")._request.connection._process


def test_a_command_starts_no_process_on_the_host(box, monkeypatch):
    def childrens_page_faults():
        return Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[8]

    def children():
        return "".join(it.read_text() for it in Path(f"/proc/{server.pid}/task").glob("*/children"))

    # This server has made no sandbox, so it has no supervisor to reap.
    box = Sandbox.connect(box.name, runtime=[*shlex.split(os.environ["STOCKADE"]), "--log-format=text"])
    server = server_of(box)
    monkeypatch.setattr(subprocess, "Popen", None)
    box.write("/tmp/quiet", "text")
    assert box.run("cat /tmp/quiet").stdout == box.read("/tmp/quiet") == "text"
    command = box.start("echo ready; sleep 600")
    wait_until(lambda: command.stdout)
    assert (children(), childrens_page_faults()) == ("", "0")
    command.kill()
    command.wait()


def test_paths_and_variables_are_pythons_present_ones(box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "late")
    monkeypatch.delenv("HOME")
    tmp_path.chmod(0o755)
    Path("-").write_text("here")
    with pytest.warns(RuntimeWarning, match="HOME"):
        made = Sandbox(workspace=".:ro", arguments=["-e", "LATE", "-e", "HOME"])
    with made:
        assert made.run("echo $LATE $(cat ./-)").stdout == "late here\n"
    box.put("-", "/tmp/dash")
    box.get("/tmp/dash", "back\udcff")
    assert Path("back\udcff").read_text() == "here"


def test_a_policy_that_changed_is_read_again(tmp_path):
    policy = tmp_path / "policy.toml"
    runtime = [*shlex.split(os.environ["STOCKADE"]), "--policy", str(policy)]
    for text, message in [("first = 1", "first"), ("second = 2", "second")]:
        policy.write_text(text)
        with pytest.raises(Refused, match=message):
            Sandbox(runtime=runtime)


def test_threads_share_a_server_and_a_stalled_listener_holds_up_no_other_command(box):
    go = threading.Event()
    stalled = box.start("head -c 20000000 /dev/zero", on_stdout=lambda text: go.wait(), max_output=1 << 30)
    with ThreadPoolExecutor(8) as threads:
        echoed = threads.map(lambda number: box.run("cat", stdin=str(number)).stdout, range(24))
        assert list(echoed) == [str(number) for number in range(24)]
    assert stalled.running and len(stalled.stdout) <= 1 << 20
    go.set()
    assert len(stalled.wait().stdout_bytes) == 20_000_000


def test_a_server_that_died_is_started_again(box):
    command = box.start("sleep 600")
    server_of(box).kill()
    with pytest.raises(Error, match="has ended"):
        command.wait()
    wait_until(lambda: sleepers(box) == 0)


def test_a_forked_child_has_its_own_server_and_keeps_nothing_of_its_parents_alive(box):
    script = """
import os, sys, stockade
box = stockade.Sandbox.connect(sys.argv[1])
tied, free = stockade.Sandbox(die_with_parent=True), stockade.Sandbox()
box.start("echo; sleep 600", on_stdout=print)
if os.fork() == 0:
    print(box.run("echo child").stdout.strip(), tied.name, free.name, file=sys.stderr, flush=True)
sys.stdin.read()
"""
    pipe, words = subprocess.PIPE, [sys.executable, "-W", "ignore", "-c", script, box.name]
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as python:
        said, tied, free = python.stderr.readline().split()
        wait_until(lambda: sleepers(box) == 1)
        python.kill()
        wait_until(lambda: sleepers(box) == 0)
        wait_until(lambda: tied not in [row["name"] for row in box._target.binary.call("sandbox.list")])
    assert (said, Sandbox.connect(free).run("true").ok) == ("child", True)
    Sandbox.connect(free).delete()


def test_an_interrupt_ends_only_the_command_that_python_waits_for(box):
    script = """
import os, sys, stockade
box = stockade.Sandbox.connect(sys.argv[1])
other = box.start("cat", keep_stdin=True)
try:
    box.run("echo; sleep 600", on_stdout=lambda text: os.killpg(0, 2))
except KeyboardInterrupt:
    other.write("unharmed")
    other.close_stdin()
    print(other.wait().stdout)
"""
    restore = "import signal; signal.signal(2, signal.default_int_handler)"
    words = [sys.executable, "-c", restore + script, box.name]
    assert subprocess.run(words, capture_output=True, check=True, start_new_session=True).stdout == b"unharmed\n"
    wait_until(lambda: sleepers(box) == 0)


def test_input_that_a_command_no_longer_takes_is_a_broken_pipe(box):
    command = box.start("true", keep_stdin=True)
    with pytest.raises(BrokenPipeError):
        command.write(bytes(64 << 20))
    assert command.wait().ok
