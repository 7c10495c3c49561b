import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest


@pytest.fixture
def model(sync_project):
    """An endpoint on loopback that speaks OpenAI's chat API."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], asked["model"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": server.answer}}]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer = [], 'Certainly! ```{"cents": 1234}```'
        url = f"http://127.0.0.1:{server.server_port}/v1"
        sync_project.environment |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "key", "no_proxy": "*"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_the_demo_pays_twice_without_waypost_and_once_with_it(sync_project):
    text = sync_project.waypost("demo").out
    assert "The model is a script" in text
    assert "Verdict: safe to resume" in text
    [totals] = [line for line in text.splitlines() if "2 payments" in line]
    assert "1 payment" in totals
    assert "1 payment" in text.splitlines()[-2]
    assert "0 payments" in text.splitlines()[-2]
    assert list(Path().iterdir()) == []


def test_the_demo_can_ask_a_real_endpoint(sync_project, model):
    assert "1234 cents" in sync_project.waypost("demo", "--model", "tiny").out
    assert set(model.requests) == {("/v1/chat/completions", "Bearer key", "tiny")}


def test_a_model_that_gives_no_amount_stops_the_demo_with_the_cause(sync_project, model):
    model.answer = "I would rather not."
    assert "named no refund" in sync_project.waypost("demo", "--model", "tiny", exits=2).err
