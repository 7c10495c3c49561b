"""The errors here come from the real libraries, talking to a server on loopback."""

import json
import socket
import threading
import urllib.request
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import pydantic
import pytest

from waypost._policy.classes import classify, retry_after_seconds

MESSAGES = [{"role": "user", "content": "hi"}]


def by_openai(url):
    with openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client:
        client.chat.completions.create(model="m", messages=MESSAGES)


def by_anthropic(url):
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        client.messages.create(model="m", max_tokens=1, messages=MESSAGES)


def by_httpx(url):
    httpx.post(url).raise_for_status()


def by_urllib(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"")
    except urllib.error.HTTPError as error:
        error.close()
        raise


SDKS = [by_openai, by_anthropic, by_httpx]


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def answer():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = server.reply
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            text = json.dumps({"error": body})
            self.wfile.write((f"event: error\ndata: {text}\n\n" if status == 200 else text).encode())

        def log_message(self, *_):
            pass

    def answer(ask, status, headers=None, **body):
        server.reply = status, headers or {}, body
        return error_of(ask, f"http://127.0.0.1:{server.server_port}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield answer
        server.shutdown()


@pytest.mark.parametrize("ask", [*SDKS, by_urllib])
def test_a_status_gives_the_class(answer, ask):
    wanted = dict.fromkeys([408, 500, 503, 529], "transient") | dict.fromkeys([400, 401, 404, 501], "permanent")
    wanted[429] = "rate_limited"
    assert {status: classify(answer(ask, status)) for status in wanted} == wanted


@pytest.mark.parametrize("ask", SDKS)
def test_the_body_tells_an_overflow_and_an_empty_account(answer, ask):
    overflows = [
        {"code": "context_length_exceeded"},
        {"message": "prompt is too long: 9 > 8"},
        {"type": "exceed_context_size_error"},
    ]
    assert {classify(answer(ask, 400, **body)) for body in overflows} == {"context_overflow"}
    assert classify(answer(ask, 429, code="insufficient_quota")) == "permanent"


@pytest.mark.parametrize("ask", [*SDKS, by_urllib])
def test_retry_after_is_read_in_each_of_its_forms(answer, ask):
    forms = [
        {"Retry-After": "7"},
        {"retry-after-ms": "1500"},
        {"Retry-After": formatdate(1030)},
        {"Retry-After": "soon"},
        {},
    ]
    assert [retry_after_seconds(answer(ask, 429, headers), 1000) for headers in forms] == [7, 1.5, 30, None, None]


@pytest.mark.parametrize("ask", [*SDKS, by_urllib])
def test_a_refused_connection_is_transient(ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert classify(error_of(ask, f"http://127.0.0.1:{unused.getsockname()[1]}")) == "transient"


def test_parsing_errors_are_invalid_output_and_the_unknown_is_permanent():
    assert classify(error_of(json.loads, "{")) == "invalid_output"
    assert classify(error_of(pydantic.TypeAdapter(int).validate_python, "x")) == "invalid_output"
    assert {classify(error) for error in (KeyError(), FileNotFoundError(2, ""), httpx.UnsupportedProtocol(""))} == {
        "permanent"
    }


def streamed_by_openai(url):
    with openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client:
        list(client.chat.completions.create(model="m", messages=MESSAGES, stream=True))


def streamed_by_anthropic(url):
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        list(client.messages.create(model="m", max_tokens=1, messages=MESSAGES, stream=True))


@pytest.mark.parametrize(
    ("ask", "body", "expected"),
    [
        (streamed_by_anthropic, {"type": "overloaded_error"}, "transient"),
        (streamed_by_anthropic, {"type": "rate_limit_error"}, "rate_limited"),
        (streamed_by_anthropic, {"type": "invalid_request_error"}, "permanent"),
        (streamed_by_openai, {"type": "server_error"}, "transient"),
        (streamed_by_openai, {"code": "context_length_exceeded"}, "context_overflow"),
    ],
)
def test_an_error_in_the_middle_of_a_stream_has_its_class(answer, ask, body, expected):
    assert classify(answer(ask, 200, {"Content-Type": "text/event-stream"}, **body)) == expected
