"""Prepare once and run many, on a node with no engine. $IMAGE is in a registry, and has Python and pip."""

import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stockade import Images, Sandbox

TESTS = """
import unittest, greeting
class Test(unittest.TestCase):
    def test_word(self): self.assertEqual(greeting.WORD, "hello")
"""
SERVER = "import http.server as it; it.HTTPServer(('', 8000), it.BaseHTTPRequestHandler); print('listening'); 1 / 0"
READER = "import sys, stockade; job = stockade.Sandbox.connect(sys.argv[1]).job(sys.argv[2]); print(job.wait().status, job.logs())"


def wheel(folder):
    path = folder / "greeting-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("greeting.py", 'WORD = "hello"')
        archive.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("greeting-1.0.dist-info/RECORD", "")
    return path


def kill_all_of_stockades_processes():
    """Each of those with this test's state folder in its command line, and all that descend from them."""
    words = os.environ["STOCKADE"].split()
    root = words[words.index("--root") + 1].encode()
    waiting, found = [], set()
    for line in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if line.read_bytes().startswith(b"stockade\0helper\0supervisor\0" + root + b"/"):
                waiting.append(int(line.parent.name))
        except OSError:
            continue
    while waiting:
        found.add(pid := waiting.pop())
        try:
            waiting += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        except OSError:
            continue
    assert found
    subprocess.run(["kill", f"-{signal.SIGKILL.value}", *map(str, found)], check=False, capture_output=True)


def test_prepare_once_and_run_many(tmp_path):
    image, images = os.environ["IMAGE"], Images()
    name = "prepared-" + image.partition(":")[0].replace(".", "-")
    with Sandbox(image=image, user="root") as base:
        base.put(wheel(tmp_path), "/tmp")
        installed = base.run(
            "pip install -q --no-index --break-system-packages /tmp/*.whl && python3 -c 'import greeting as it; print(it.__file__)'"
        )
        assert installed.stdout.startswith("/usr/local/lib/"), installed.stderr
        base.write("test_greeting.py", TESTS)
        base.snapshot(name)
        forks = base.fork(8)
    with ThreadPoolExecutor(2) as threads:
        for result in threads.map(lambda fork: fork.run("python3 -m unittest"), forks):
            assert result.ok and "Ran 1 test" in result.stderr, result.stderr

    stopped, crashed = forks[:2]
    stopped.write("own", "kept")
    stopped.stop()
    job = crashed.spawn(["python3", "-u", "-c", SERVER])
    job.wait()
    kill_all_of_stockades_processes()
    assert stopped.run("python3 -m unittest && cat own").stdout == "kept"
    log = subprocess.run(
        [sys.executable, "-c", READER, crashed.name, job.id], check=True, capture_output=True, text=True
    )
    assert log.stdout.startswith("1 listening") and "ZeroDivisionError" in log.stdout
    for fork in forks:
        fork.delete()

    with Sandbox(image=name, pull="never") as box:
        assert box.run("python3 -m unittest").ok
    images.remove(name)
    images.remove(image)
