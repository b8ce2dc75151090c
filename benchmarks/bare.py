"""The baseline: start, load and stop the server of a manifest, with no judging and no records.

Prints how many seconds the server lived.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random


def main() -> None:
    manifest = json.loads(Path(sys.argv[1]).read_text())
    (node,) = manifest["nodes"]
    command, load = node["command"], manifest["scenario"]["load"]
    url = f"http://127.0.0.1:{command[command.index('--port') + 1]}/v1"
    model = command[command.index("--served-model-name") + 1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(seed: int) -> None:
        prompt = Random(seed).choices(range(100, 2000), k=load["prompt_tokens"])
        body = {"model": model, "prompt": prompt, "max_tokens": load["output_tokens"]}
        body |= {"ignore_eos": True, "temperature": 0, "stream": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
        with opener.open(request, timeout=600) as response:
            response.read()

    def answers() -> bool:
        try:
            opener.open(f"{url}/models", timeout=10).close()
        except OSError:
            return False
        return True

    with tempfile.TemporaryDirectory() as scratch:
        env = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        env |= dict.fromkeys(node["private_folders"], scratch) | node["env"]
        began = time.monotonic()
        server = subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert server.stdout
        # The pipe closes when the last of the server's processes has gone.
        reader = threading.Thread(target=server.stdout.read)
        reader.start()
        try:
            while not answers():
                if server.poll() is not None:
                    sys.exit("the server died")
                time.sleep(0.05)
            with ThreadPoolExecutor(load["requests"]) as pool:
                list(pool.map(complete, range(load["requests"])))
        finally:
            server.send_signal(signal.Signals[sys.argv[2]])
            reader.join()
            server.wait()
        print(time.monotonic() - began)


if __name__ == "__main__":
    main()
