#!/usr/bin/env python3
"""Reproduces a failure of vLLM. Run it with the Python that has vLLM, and any `needs` below.

Exit code 1: the reported error showed. 0: nothing went wrong. 125: something else did.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

CASE: dict[str, Any] = {}

HERE = Path(__file__).resolve().parent
NOT_UP = "the server did not come up"
has_shown = threading.Event()
ray_nodes_up = threading.Semaphore(0)
troubles: list[str] = []
answers: list[Any] = []  # to probes
has_chunk, is_paused = threading.Event(), threading.Event()
ROUTES: dict[str, Any] = CASE.get("routes", {})  # the ports, where there are several API servers
turns = itertools.count()


def launch(node: dict[str, Any], values: dict[str, str]) -> subprocess.Popen[bytes]:
    def filled(text: str) -> str:
        for name, value in values.items():
            text = text.replace("{" + name + "}", value)
        return os.path.expandvars(text)

    command = [filled(word) for word in node["command"]]
    env = {**os.environ, **{name: filled(value) for name, value in node["env"].items()}}
    print("+", *command, flush=True)
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, env=env, cwd=HERE, start_new_session=True, **pipes)
    threading.Thread(target=relay, args=(process, node.get("name")), daemon=True).start()
    return process


def relay(process: subprocess.Popen[bytes], name: str | None) -> None:
    unseen = CASE["error"]
    for line in process.stdout or ():
        os.write(1, f"{name} | ".encode() + line if name else line)
        if b"Ray runtime started." in line:
            ray_nodes_up.release()
        unseen = [words for words in unseen if not re.search(words, line.decode(errors="replace"))]
        if CASE["error"] and not unseen:
            has_shown.set()


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=CASE["timeouts"]["request"])


def headers(engine: int | None = None) -> dict[str, str]:
    key = os.path.expandvars(CASE["api_key"])
    pin = {} if engine is None else {"X-data-parallel-rank": str(engine)}
    return {"Content-Type": "application/json", "Authorization": f"Bearer {key}", **pin}


def wait_until_up(port: int, processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + CASE["timeouts"]["startup"]
    while not (troubles or has_shown.wait(0.2)):
        if time.monotonic() > deadline or any(p.poll() is not None for p in processes):
            troubles.append(NOT_UP)
            return
        with contextlib.suppress(OSError), contextlib.closing(connect(port)) as connection:
            if port == ROUTES.get("router"):  # it need not list any model
                connection.connect()
                return
            connection.request("GET", "/v1/models", headers=headers())
            if connection.getresponse().status == 200:
                return


def route(port: int, engine: int | None) -> tuple[int | None, int, int | None]:
    """Chooses a prefiller's port, the port that generates, and the DP rank to name there."""
    if not ROUTES or ROUTES["router"]:
        return None, ROUTES.get("router", port), engine
    turn, prefillers, decoders = next(turns), ROUTES["prefill"], ROUTES["decode"]
    port, engine = (
        (decoders[turn % len(decoders)], None) if engine is None else ROUTES["engines"][engine]
    )
    return prefillers[turn % len(prefillers)] if prefillers else None, port, engine


def prefilled(port: int, path: str, body: dict[str, Any]) -> dict[str, Any]:
    """Has a prefiller compute the prompt, and gives the decoder's request for its blocks."""
    first = {k: v for k, v in body.items() if k not in ("stream_options", "min_tokens")}
    first.update({"max_completion_tokens": 1} if "max_completion_tokens" in body else {})
    with contextlib.closing(connect(port)) as connection:
        payload = json.dumps({**first, **ROUTES["first_step"]}).encode()
        connection.request("POST", path, payload, headers())
        response = connection.getresponse()
        answer = response.read()
    if response.status != 200:
        raise OSError(f"in the prefill step: HTTP {response.status}: {answer[:300]!r}")
    params = json.loads(answer).get("kv_transfer_params")
    return {**body, "kv_transfer_params": params} if params else body


def check_transfers(requests: int) -> None:
    """A decoder may compute the last token of each prompt, and has to be sent all others."""
    computed = 0.0
    for port in ROUTES["decode"]:
        with contextlib.closing(connect(port)) as connection:
            connection.request("GET", "/metrics", headers=headers())
            metrics = connection.getresponse().read().decode()
        computed += sum(map(float, re.findall(ROUTES["computed"], metrics)))
    print(f"The decoders computed {computed:.0f} tokens of {requests} prompts themselves.")
    if computed > requests:
        has_shown.set()


def send(
    port: int, request: dict[str, Any], slots: threading.Semaphore, go: threading.Event
) -> None:
    body, chunks, events = request["body"], 0, list[bytes]()
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    path = request.get("path", path)
    prefiller, port, engine = route(port, request.get("engine"))
    try:
        if prefiller:
            go.wait()
            body = prefilled(prefiller, path, body)
        with contextlib.closing(connect(port)) as connection:
            payload = json.dumps(body).encode()
            connection.connect()
            go.wait()
            connection.request("POST", path, payload, headers(engine))
            with connection.getresponse() as response:
                for line in response:
                    if b"Generation is paused" in line and request.get("may_be_rejected"):
                        return
                    if response.status != 200 or line.startswith(b'data: {"error"'):
                        raise OSError(f"HTTP {response.status}: {line[:300]!r}")
                    has_chunk.set()
                    chunks += line.startswith(b"data:")
                    if chunks == request.get("hang_up_after") or line.startswith(b"data: [DONE]"):
                        answers.extend([answer_to(request, events)] if "probe" in request else [])
                        return
                    events += [line[5:]] if line.startswith(b"data:") else []
        if body.get("stream") or response.status != 200:
            raise OSError("the answer was cut off")
    except (OSError, http.client.HTTPException) as error:
        troubles.append(f"a request failed: {error}")
    finally:
        slots.release()


def answer_to(request: dict[str, Any], events: list[bytes]) -> Any:
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    steps = [
        {"chosen": token, "logprob": given["token_logprobs"][n], "top": given["top_logprobs"][n]}
        for given in filter(None, (choice.get("logprobs") for choice in choices))
        for n, token in enumerate(given["tokens"])
    ]
    said = {"logprobs": steps, "text": "".join(choice["text"] for choice in choices)}
    known = {"engine": request.get("engine"), "error": None}
    return SimpleNamespace(fields={**request["probe"], **known, **said})


def check_probes() -> None:
    """Compares the answers under load with those that the idle server gave."""
    sys.path.insert(0, str(HERE))
    from harness.core.logprobs import has_nan
    from harness.core.probe_comparison import ProbeComparison

    compared = ProbeComparison(answers, CASE["tolerance"])
    for probe in compared.repeated[:5]:
        print(f"An answer is not the idle server's: {probe.how}")
    if compared.repeated or any(map(has_nan, answers)):
        has_shown.set()
    elif not any(found.is_telling for found in compared.matches):
        troubles.append("no answer under load could be compared with the idle server's")


def send_batch(port: int, batch: dict[str, Any]) -> None:
    began, requests = time.monotonic(), batch["requests"]
    slots = threading.Semaphore(batch["concurrency"] or len(requests))
    threads: list[threading.Thread] = []
    go = threading.Event()  # threads start slowly, and a burst has to arrive as one
    for request in requests:
        wait = began + request.get("at", 0) - time.monotonic()
        if threads and (wait > 0 or len(threads) == batch["concurrency"]):
            go.set()
        time.sleep(max(0, wait))
        slots.acquire()
        if is_paused.is_set():  # as the harness does, it sends a paused server nothing more
            go.set()
        while is_paused.is_set() and not (troubles or has_shown.wait(0.01)):
            pass
        if troubles or has_shown.is_set():
            break
        threads.append(threading.Thread(target=send, args=(port, request, slots, go), daemon=True))
        threads[-1].start()
    go.set()
    while any(thread.is_alive() for thread in threads) and not has_shown.wait(0.01):
        pass


def take_steps(port: int, steps: list[dict[str, Any]], is_sent: threading.Event) -> None:
    """Until the load `is_sent`, each step waits for a token, so that it meets open requests."""
    held: list[threading.Thread] = []
    for step in steps:
        has_chunk.clear()
        while not (is_paused.is_set() or is_sent.is_set() or has_chunk.wait(0.01)):
            pass
        if troubles or has_shown.is_set():
            return
        if not step["serves"]:
            is_paused.set()
        try:
            # Every API server is asked before any is waited for, since engines pause together.
            connections = [connect(own) for own in ROUTES.get("decode", [port])]
            for connection in connections:
                connection.request("POST", step["path"], json.dumps(step["body"] or {}), headers())
            for connection in connections:
                if (response := connection.getresponse()).status != 200:
                    raise OSError(f"HTTP {response.status}: {response.read(300)!r}")
        except (OSError, http.client.HTTPException) as error:
            troubles.append(f"the step {step['path']} failed: {error}")
            return
        for request in step["held"]:
            go = threading.Event()
            go.set()
            own = (port, {**request, "may_be_rejected": True}, threading.Semaphore(), go)
            held.append(threading.Thread(target=send, args=own, daemon=True))
            held[-1].start()
        time.sleep(0.5 if step["held"] else 0)
        if step["serves"]:
            is_paused.clear()
            while held:
                held.pop().join()


def send_all(port: int, batches: list[dict[str, Any]]) -> None:
    stepping, is_sent = None, threading.Event()
    for batch in batches:
        if "steps" not in batch:
            for request in batch["requests"]:
                request["may_be_rejected"] = stepping is not None
            send_batch(port, batch)
            continue
        is_sent.set()
        if stepping:
            stepping.join()
            stepping = None
        if batch["during"]:
            is_sent.clear()
            own = (port, batch["steps"], is_sent)
            stepping = threading.Thread(target=take_steps, args=own, daemon=True)
            stepping.start()
        else:
            take_steps(port, batch["steps"], is_sent)


def wait_for_end(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(process.poll() is None for process in processes) and not has_shown.wait(0.1):
        if time.monotonic() > deadline:
            troubles.append(f"it had not ended after {seconds:.0f} s")
            return
    if CASE["stop"] is None and any(process.returncode for process in processes):
        troubles.append("it ended with an error")


def start(port: int, values: dict[str, str], processes: list[subprocess.Popen[bytes]]) -> None:
    """Starts every node, and a router once its servers are up."""
    ports = ROUTES["prefill"] + ROUTES["decode"] if ROUTES else [port]
    for own in filter(None, (*ports, ROUTES.get("router"))):
        socket.create_server(("127.0.0.1", own)).close()  # vLLM would share it with a stranger
    nodes = CASE["nodes"][:-1] if ROUTES.get("router") else CASE["nodes"]
    for node in nodes:
        if node["command"]:  # else it only has Ray's actors
            processes.append(launch(node, values))
    for own in ports if CASE["stop"] else ():
        wait_until_up(own, processes)
    if ROUTES.get("router") and not (troubles or has_shown.is_set()):
        processes.append(launch(CASE["nodes"][-1], values))
        wait_until_up(ROUTES["router"], processes)


def serve(port: int, processes: list[subprocess.Popen[bytes]]) -> None:
    batches = json.loads((HERE / "requests.json").read_text())
    send_all(port, batches)
    if "computed" in ROUTES and not troubles:
        check_transfers(sum(len(batch["requests"]) for batch in batches))
    if CASE["tolerance"] and not troubles:
        check_probes()
    if not (troubles or has_shown.is_set()):
        for process in processes:
            stop = os.killpg if CASE["stop"]["to"] == "group" else os.kill
            stop(process.pid, signal.Signals[CASE["stop"]["signal"]])
        wait_for_end(processes, CASE["timeouts"]["shutdown"])


def start_ray(values: dict[str, str], started: list[subprocess.Popen[bytes]]) -> None:
    """Starts a private cluster on this machine, one node after another."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    values["temp"] = tempfile.mkdtemp(dir="/tmp")  # the paths of Ray's sockets have to be short
    Path(values["temp"], "ray_non_carry_over_env_vars.json").write_text('["NCCL_HOSTID"]')
    os.environ.update(RAY_AUTH_TOKEN=os.urandom(32).hex(), VLLM_CONFIG_ROOT=values["temp"])
    for node in CASE["nodes"]:
        env = {**node["env"], **node["ray"]["env"]}
        started.append(launch({"command": node["ray"]["command"], "env": env}, values))
        deadline = time.monotonic() + CASE["timeouts"]["startup"]
        while not ray_nodes_up.acquire(timeout=0.1):
            if started[-1].poll() is not None or time.monotonic() > deadline:
                raise OSError("Ray did not start")


def free_ports(*names: str) -> dict[str, str]:
    with contextlib.ExitStack() as held:
        bound = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {name: str(bound[place].getsockname()[1]) for place, name in enumerate(names)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CASE["model"], help="default: %(default)s")
    beside = shutil.which("vllm", path=os.path.dirname(sys.executable))
    values = {"model": parser.parse_args().model, **free_ports("port", "gcs_port", "client_port")}
    port = int(values["port"])
    values.update(python=sys.executable, vllm=beside or "vllm")
    # In a background job SIGINT is ignored, and vLLM would inherit that.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    processes: list[subprocess.Popen[bytes]] = []
    of_ray: list[subprocess.Popen[bytes]] = []
    try:
        if "ray" in CASE["nodes"][0]:
            start_ray(values, of_ray)
        start(port, values, processes)
        if CASE["stop"]:
            serve(port, processes)
        else:
            wait_for_end(processes, CASE["timeouts"]["startup"] + CASE["timeouts"]["request"])
        has_shown.wait(10 if troubles else 1)  # the log trails a failed request
        if has_shown.is_set():
            time.sleep(1)  # for the rest of the traceback
    except OSError as error:
        print(f"Could not start vLLM: {error}")
        return 125
    finally:
        for process in processes + of_ray:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if "temp" in values:
            shutil.rmtree(values["temp"], ignore_errors=True)
    if has_shown.is_set():
        print(f"\nREPRODUCED: {CASE['reported']}")
        return 1
    print(f"\nFAILED: {troubles[0]}" if troubles else "\nNothing went wrong.")
    print(f"The report has: {CASE['reported']}")
    has_own_sign = CASE["error"] or CASE["tolerance"] or "computed" in ROUTES
    is_other = has_own_sign or (NOT_UP in troubles) != (CASE["phase"] == "startup")
    return 0 if not troubles else 125 if is_other else 1


if __name__ == "__main__":
    sys.exit(main())
