"""$BUSYBOX is an image's archive."""

import asyncio
import os
import tarfile
import uuid
from urllib.request import urlopen

import pytest
from stockade import AsyncImages, AsyncSandbox, Error, Images, NotFound, Sandbox


def test_a_stopped_sandbox_keeps_its_files_and_its_jobs_output():
    with Sandbox(idle_timeout="never") as box:
        box.write("/tmp/kept", "kept")
        shell, job = box.shell(), box.spawn("echo so far; touch /tmp/up; exec sleep 600")
        shell.run("cd /usr; until [ -e /tmp/up ]; do sleep 0.02; done")
        while not job.logs():
            pass
        box.stop()
        assert (job.wait().ended, job.logs(), box.status()) == ("failed", "so far\n", "stopped")
        box.resume()
        assert box.status() == "running"
        with pytest.warns(RuntimeWarning, match="had ended"):
            assert shell.run("true").shell_lost
        box.stop()
        assert Sandbox.connect(box.name).read("/tmp/kept") == "kept"


def test_prune_deletes_only_stopped_sandboxes():
    with Sandbox() as running, Sandbox() as stopped:
        stopped.stop()
        assert (Sandbox.prune(older_than=3600), Sandbox.prune()) == ([], [stopped.name])
        assert running.run("true").ok


def test_a_prepared_root_becomes_an_image(tmp_path):
    name, images = f"prepared-{uuid.uuid4().hex}", Images()
    with Sandbox(image=os.environ["BUSYBOX"], user="root") as box:
        assert box.run("id -u > /prepared").ok
        assert box.snapshot(name) == name
    with Sandbox(image=name, pull="never") as box:
        assert box.read("/prepared") == "0\n"
    images.save(name, tmp_path / "image.tar")
    with tarfile.open(tmp_path / "image.tar") as archive:
        assert "oci-layout" in archive.getnames()
    images.remove(name)
    with pytest.raises(NotFound):
        Sandbox(image=name, pull="never")
    with pytest.raises(Error):
        images.pull("No Reference")


def test_forks_have_their_parents_files_and_with_deletes_them():
    with Sandbox() as parent:
        parent.write("/tmp/file", "parent")
        first, second = parent.fork(2)
    with first, second:
        first.write("/tmp/file", "first")
        assert (first.read("/tmp/file"), second.read("/tmp/file")) == ("first", "parent")
    with pytest.raises(NotFound):
        first.status()


def test_a_port_can_be_published_later():
    with Sandbox(image=os.environ["BUSYBOX"]) as box:
        assert box.run("echo served > /tmp/index.html; httpd -p 8000 -h /tmp").ok
        port = box.publish(8000)
        with urlopen(f"http://127.0.0.1:{port}") as page:
            assert (page.read(), box.port(8000)) == (b"served\n", port)


def test_asyncio_can_stop_snapshot_and_fork():
    async def main():
        async with AsyncSandbox(image=os.environ["BUSYBOX"]) as parent:
            await parent.write("/tmp/file", "parent")
            await AsyncImages().remove(await parent.snapshot(f"prepared-{uuid.uuid4().hex}"))
            [fork] = await parent.fork()
            async with fork:
                await fork.stop()
                assert (await fork.status(), await AsyncSandbox.prune(3600)) == ("stopped", [])
                await fork.resume()
                assert (await fork.read("/tmp/file"), await fork.publish(80)) == ("parent", await fork.port(80))

    asyncio.run(main())
