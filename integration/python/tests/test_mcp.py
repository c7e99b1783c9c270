import asyncio
import os
import subprocess
import sys
import uuid

from mcp import Client, StdioServerParameters


async def test_the_official_client_works_in_one_sandbox_and_chooses_nothing(tmp_path):
    arguments = ["-m", "stockade.mcp", "--workspace", str(tmp_path)]
    os.chown(tmp_path, 4000, 4000)
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))) as client:
        tools = {tool.name: set(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools}
        assert tools == {
            "run": {"command", "timeout", "cwd", "stdin"},
            "write_file": {"path", "content", "encoding"},
            "read_file": {"path", "encoding"},
            "list_files": {"path"},
        }

        async def call(tool, **arguments):
            answer = await client.call_tool(tool, arguments)
            assert not answer.is_error, answer
            return answer.structured_content

        await call("write_file", path="/tmp/data", content="AP8=", encoding="base64")
        ran = await call("run", command="cp /tmp/data copy; wc -c <copy; exit 4")
        assert (ran["stdout"], ran["exit_status"], (tmp_path / "copy").read_bytes()) == ("2\n", 4, b"\0\xff")
        assert (await call("read_file", path="copy", encoding="base64"))["result"] == "AP8="
        assert (await call("list_files"))["result"] == [{"name": "copy", "kind": "file", "size": 2}]
        assert (await call("run", command="sleep 600", timeout=1))["ended"] == "timeout"

        on_host = await client.call_tool("read_file", {"path": str(tmp_path / "copy")})
        assert on_host.is_error and "no such file" in on_host.content[0].text
        assert (await client.call_tool("run", {"command": "true", "cwd": "--tier=trusted"})).structured_content[
            "exit_status"
        ] == 126


async def test_a_variable_is_on_no_command_line_and_an_unknown_argument_is_an_error():
    value = uuid.uuid4().hex
    arguments = ["-m", "stockade.mcp", "-e", f"A={value}\n1", f"--env=B={value}"]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))) as client:
        ran = await client.call_tool("run", {"command": "echo $A $B"})
        assert ran.structured_content["stdout"] == f"{value} 1 {value}\n"
        lines = await asyncio.to_thread(subprocess.check_output, ["ps", "-eww", "-o", "args"])
        assert b"stockade.mcp" in lines and value.encode() not in lines
        refused = await client.call_tool("run", {"command": "touch ran", "workdir": "/tmp"})
        assert refused.is_error and "no argument 'workdir'" in refused.content[0].text
        assert (await client.call_tool("list_files", {})).structured_content["result"] == []
