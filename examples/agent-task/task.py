"""What an agent's task asks of a sandbox, from the first install to the clean-up.

    python3 task.py --image python:3.13-slim --allow packages.example.com \\
        --index https://packages.example.com/simple --package greeting

The working folder is the workspace, and gets `report.txt`. Other options go to `stockade sandbox create`.
"""

import argparse
import subprocess
import sys
import time

from stockade import NotFound, Sandbox

CHECK = """
import time, urllib.request
for attempt in range(300):
    try:
        print(urllib.request.urlopen("http://127.0.0.1:8000/page").read().decode())
        break
    except OSError:
        time.sleep(0.1)
"""

RECONNECT = "import stockade, sys; print(stockade.Sandbox.connect(sys.argv[1]).read('/tmp/site/page'))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in ("--image", "--index", "--package"):
        parser.add_argument(option, required=True)
    parser.add_argument("--idle", type=float, default=10, help="seconds until it is reclaimed")
    args, more = parser.parse_known_args()

    box = Sandbox(image=args.image, workspace=".", idle_timeout=args.idle, arguments=more)

    installed = box.run(["python3", "-m", "pip", "install", "--user", "--index-url", args.index, args.package])
    if not installed.ok:
        box.delete()
        sys.exit(f"{installed.stderr}denied: {installed.denied}")
    print("installed:", box.run(["python3", "-c", f"import {args.package} as it; print(it.__name__)"]).stdout.strip())

    box.write("/tmp/site/page", "hello from the server")
    box.run("python3 -m http.server --bind 127.0.0.1 8000 &", cwd="/tmp/site")
    print("served:", box.run(["python3", "-"], stdin=CHECK).stdout.strip())

    print("a slow command:", box.run("sleep 600", timeout=1).ended)
    box.run("python3 - | tee /tmp/answer >report.txt", stdin=CHECK)
    print("fetched:", box.read("/tmp/answer").strip())

    other = subprocess.run([sys.executable, "-c", RECONNECT, box.name], check=True, stdout=subprocess.PIPE, text=True)
    print("from another process:", other.stdout.strip())

    # Looking for a sandbox is no use of it.
    try:
        while Sandbox.connect(box.name):
            time.sleep(1)
    except NotFound:
        print("reclaimed")


if __name__ == "__main__":
    main()
