"""A plan's second service is started, awaited, stopped and checked as its first is."""

import signal
import sys
from dataclasses import replace

import pytest

from harness.core.plan import Readiness, Service
from harness.run import launch_plan
from tests.support import events

# It listens only after the server does, so a run that did not wait for it would be ready first.
SIDECAR = """
import http.server, json, signal, socket, sys, time

port, server_port, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
while socket.socket().connect_ex(("127.0.0.1", server_port)):
    time.sleep(0.05)
time.sleep(1)

class Models(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": name}]}).encode())

http.server.HTTPServer(("127.0.0.1", port), Models).serve_forever()
"""


@pytest.fixture
def add_sidecar(monkeypatch):
    def add(name=None):
        make_plan = launch_plan.make_plan

        def with_sidecar(case, target, model, allocation, variables):
            plan = make_plan(case, target, model, allocation, variables)
            (server,), port = plan.services, allocation.ports[1]
            words = [str(port), str(server.port), name or plan.served_name]
            node = replace(server.nodes[0], command=[sys.executable, "-c", SIDECAR, *words])
            sidecar = Service([node], port, Readiness.HTTP, signal.SIGUSR1, signals_group=False)
            return replace(plan, services=[server, sidecar])

        monkeypatch.setattr(launch_plan, "make_plan", with_sidecar)

    return add


def test_each_service_is_awaited_and_gets_its_own_stop_signal(bench, add_sidecar):
    add_sidecar()
    attempt = bench.run(parallel={"tp": 2}, shutdown={"signal": "SIGTERM"})
    folder = attempt.folder
    assert len(attempt.manifest["nodes"]) == 2
    assert events(folder, "load-done")
    assert b"GET /v1/models" in (folder / "combined.log").read_bytes()
    assert [event["signal"] for event in events(folder, "signal")] == ["SIGTERM", "SIGUSR1"]
    assert [event["code"] for event in events(folder, "exit") if event["node"] == 1] == [0]
    assert bench.processes() == []


def test_a_service_that_is_not_this_launchs_is_an_error(bench, add_sidecar):
    add_sidecar(name="another")
    verdict = bench.run(parallel={"tp": 2}).verdict
    assert verdict.outcome == "error"
    assert "it serves ['another']" in verdict.root_cause.message
    assert bench.processes() == []
