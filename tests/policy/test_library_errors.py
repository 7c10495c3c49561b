"""The errors of clients and providers, raised by the real libraries against a server on loopback."""

import asyncio
import contextlib
import datetime
import functools
import json
import socket
import ssl
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import waypost
from waypost._policy.classes import classify, retry_after_seconds
from waypost._values import blobs
from waypost._values.codec import Codec

MESSAGES = [{"role": "user", "content": "hi"}]
EVENTS = {"Content-Type": "text/event-stream"}
DROPPED, SILENT, CUT_SHORT = "dropped", "silent", "cut short"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        status, body, headers = self.server.reply
        if status == SILENT:
            with contextlib.suppress(ConnectionError):
                self.rfile.read(1)  # until the client gives up
        elif status != DROPPED:
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(200 if status == CUT_SHORT else status)
            length = len(body) + (status == CUT_SHORT)
            for name, value in {"Content-Type": "application/json", "Content-Length": length, **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    requests, scheme = 0, "http"

    @property
    def url(self):
        return f"{self.scheme}://127.0.0.1:{self.server_port}"

    def error(self, ask, status, body=None, headers=None):
        self.reply = status, body or {"error": {"message": "no"}}, headers or {}
        with pytest.raises(Exception) as caught:
            ask(self.url, **{"timeout": 0.05} if status == SILENT else {})
        return caught.value

    def class_of(self, *question):
        return classify(self.error(*question))


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, Server(("127.0.0.1", 0), Handler) as server:
        patch.setenv("no_proxy", "*")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def by_requests(url, timeout=60):
    import requests

    requests.post(url, timeout=timeout).raise_for_status()


def by_httpx(url, timeout=60):
    import httpx

    httpx.post(url, timeout=timeout, verify=False).raise_for_status()  # loading certificates is slow


def by_aiohttp(url, timeout=60):
    import aiohttp

    async def post():
        limit = aiohttp.ClientTimeout(sock_read=timeout)
        async with aiohttp.ClientSession(raise_for_status=True, timeout=limit) as session, session.post(url) as reply:
            await reply.read()

    asyncio.run(post())


def by_stripe(url, timeout=60):
    import requests
    import stripe

    with requests.Session() as session:
        http = stripe.RequestsClient(timeout=timeout, session=session)
        client = stripe.StripeClient("sk_test_x", base_addresses={"api": url}, max_network_retries=0, http_client=http)
        client.v1.refunds.create({"charge": "ch_1"})


@functools.cache
def aws(service, url, timeout=60):
    import botocore.config
    import botocore.session

    config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=timeout)
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    return botocore.session.get_session().create_client(service, "us-east-1", endpoint_url=url, config=config, **keys)


def by_bedrock(url, timeout=60):
    aws("bedrock-runtime", url, timeout).converse(modelId="m", messages=[])


@functools.cache
def sdk(name, url):
    return getattr(__import__(name.lower()), name)(base_url=url, api_key="key", max_retries=0)


def by_openai(url, **options):
    list(sdk("OpenAI", url).chat.completions.create(model="m", messages=MESSAGES, **options))


def by_anthropic(url, **options):
    list(sdk("Anthropic", url).messages.create(model="m", max_tokens=1, messages=MESSAGES, **options))


def by_gemini(url, timeout=60):
    from google import genai

    with genai.Client(api_key="key", http_options={"base_url": url, "timeout": int(timeout * 1000)}) as client:
        client.models.generate_content(model="m", contents="hi")


def by_async_gemini(url, timeout=60):
    from google import genai

    async def generate():
        options = {"base_url": url, "timeout": int(timeout * 1000)}
        async with genai.Client(api_key="key", http_options=options).aio as client:
            await client.models.generate_content(model="m", contents="hi")

    asyncio.run(generate())


def by_litellm(url, timeout=60, model="openai/m"):
    import litellm

    with asyncio.Runner():  # or litellm makes a loop, and leaves it open
        litellm.completion(model, MESSAGES, api_base=url, api_key="key", max_retries=0, timeout=timeout)


NO_DEPS = {by_gemini: "google.genai", by_async_gemini: "google.genai", by_litellm: "litellm"}
# Only `make test-slow` installs these libraries.
MARKS = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
*GEMINI, LITELLM = (pytest.param(ask, marks=MARKS) for ask in NO_DEPS)
CLIENTS = [by_requests, by_httpx, by_aiohttp, by_stripe, by_bedrock, by_openai, by_anthropic, *GEMINI, LITELLM]


@pytest.fixture
def ask(request, server):
    if request.param in NO_DEPS:
        pytest.importorskip(NO_DEPS[request.param])
    return request.param


def asking(*clients):
    return pytest.mark.parametrize("ask", clients, indirect=True)


@asking(*CLIENTS)
def test_a_passing_failure_is_retried_and_a_refusal_is_not(server, ask):
    wanted = dict.fromkeys([DROPPED, SILENT, CUT_SHORT, 500, 503], "transient") | {429: "rate_limited"}
    wanted |= dict.fromkeys([400, 401, 402, 404], "permanent")
    if ask is by_bedrock:  # botocore accepts a short body
        del wanted[CUT_SHORT]
    assert {status: server.class_of(ask, status) for status in wanted} == wanted
    assert retry_after_seconds(server.error(ask, 429, None, {"Retry-After": "7"}), 0) == 7


@pytest.fixture(scope="module")
def untrusted(server, tmp_path_factory):
    """A server whose certificate is signed by itself."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=127.0.0.1")
    years = [datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2000, 2100)]
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).sign(key, hashes.SHA256())
    pem, file = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(private + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    with Server(("127.0.0.1", 0), Handler) as untrusted:
        untrusted.socket, untrusted.scheme = context.wrap_socket(untrusted.socket, server_side=True), "https"
        threading.Thread(target=untrusted.serve_forever, args=[0.02]).start()
        yield untrusted
        untrusted.shutdown()


@asking(by_requests, by_aiohttp, by_stripe, by_bedrock, by_openai, by_anthropic, *GEMINI, LITELLM)
def test_a_bad_certificate_is_not_retried(untrusted, ask):
    assert untrusted.class_of(ask, 503) == "permanent"


@asking(*CLIENTS)
def test_a_stored_error_has_no_credential_of_its_url_or_its_response(server, ask):
    def with_key(url):
        has_path = ask not in (by_requests, by_httpx, by_aiohttp)
        ask(url if has_path else url.replace("//", "//ann:hunter2222@") + "/?api_key=hunter2222")

    for status in (DROPPED, 401, 503):
        error = server.error(with_key, status, None, {"Set-Cookie": "id=hunter2222"})
        assert "hunter2222" not in f"{blobs.unpack(Codec().store_error(error))} {Codec().describe(error)}"


@pytest.mark.parametrize("library", ["aiohttp", "requests", "httpx", "openai", "anthropic"])
def test_a_stored_error_has_no_header_of_its_request_even_if_the_server_quotes_it(server, library):
    headers, module = {"Authorization": "Bearer hunter2222", "X-Bank": "hunter3333"}, __import__(library)

    async def post(url):
        async with module.ClientSession(raise_for_status=True) as session:
            await session.post(url, headers=headers)

    def ask(url):
        if library == "aiohttp":
            asyncio.run(post(url))
        elif library in ("requests", "httpx"):
            module.post(url, headers=headers, verify=False).raise_for_status()
        else:
            (by_openai if library == "openai" else by_anthropic)(url, extra_headers=headers)

    quoted = "That" if library == "openai" else "hunter2222"  # openai removes the header from its error's request
    error = server.error(ask, 401, said(f"{quoted} is no key"))
    assert "hunter" not in f"{blobs.unpack(Codec().store_error(error))} {Codec().describe(error)}"


def test_a_websocket_of_openai_that_closed_is_a_passing_failure():
    import openai

    assert classify(openai.WebSocketConnectionClosedError("closed", unsent_messages=[])) == "transient"


@asking(*CLIENTS)
def test_a_stored_error_is_caught_by_the_same_clauses(server, ask):
    for status in (DROPPED, 400, 429, 503):
        error = server.error(ask, status)
        back = Codec().load_error(Codec().store_error(error))
        assert isinstance(back, type(error)) and bool(str(back)) == bool(str(error))
        for name in ("status_code", "http_status", "status"):
            assert vars(back).get(name) == vars(error).get(name)


@asking(by_requests, by_aiohttp, by_stripe, by_bedrock)
def test_an_effect_that_fails_in_passing_is_in_doubt_and_is_not_sent_again(server, ask):
    app = waypost.App("shop", store="memory:")

    @app.effect
    def pay(status):
        raise server.error(ask, status)

    @app.workflow
    def main(status):
        pay(status)

    for status in (DROPPED, 429, 503):
        server.requests = 0
        for _ in range(2):
            with pytest.raises(waypost.RunBlocked, match="doubt"):
                main.run(str(status), status)
        assert server.requests == 1


def said(message, **more):
    return {"error": {"message": message, **more}}


FULL_WINDOWS = {
    "OpenAI": (400, said("Your input exceeds the context window of this model.")),
    "OpenAI, by the minute": (429, said("Request too large for gpt-4o on tokens per min (TPM): Limit 9, Requested 10")),
    "Anthropic": (400, said("input length and `max_tokens` exceed context limit: 199000 + 4096 > 200000")),
    "DeepSeek": (400, said("This model's maximum context length is 65536 tokens.")),
    "Mistral": (400, {"object": "error", "type": "invalid_request_prompt_too_long", "code": "3059"}),
    "OpenRouter": (400, said("Provider returned error", metadata={"raw": json.dumps(said("Prompt is too long"))})),
    "vLLM": (400, said("The decoder prompt (length 9) is longer than the maximum model length of 8.")),
    "Ollama": (400, {"error": "prompt too long; exceeded max context length by 17 tokens"}),
    "TGI": (422, {"error": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000"}),
    "Cerebras": (400, said("Current length is 9000 while limit is 8192")),
    "llama.cpp": (500, said("the request exceeds the available context size", type="server_error")),
}
SPENT_QUOTAS = {
    "OpenAI": (429, said("no", code="project_spend_limit_exceeded")),
    "Anthropic": (429, said("no", type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})),
    "by contract": (429, said("no", type="rate_limit_error", details={"error_code": "contract_spend_limit_reached"})),
    "DeepSeek": (402, said("Insufficient Balance")),
    "OpenRouter": (429, said("Rate limit exceeded: free-models-per-day", code=429)),
}


@asking(by_openai, by_anthropic, by_requests, LITELLM)
@pytest.mark.parametrize(("replies", "wanted"), [(FULL_WINDOWS, "context_overflow"), (SPENT_QUOTAS, "permanent")])
def test_each_provider_s_words_give_the_class(server, ask, replies, wanted):
    assert {name: server.class_of(ask, *reply) for name, reply in replies.items()} == dict.fromkeys(replies, wanted)


@pytest.mark.parametrize(
    ("client", "error", "wanted"),
    [
        (by_openai, {"code": 502, "message": "Provider disconnected"}, "transient"),
        (by_openai, {"code": 429, "message": "Slow down"}, "rate_limited"),
        (by_openai, {"code": 402, "message": "Add credits"}, "permanent"),
        (by_openai, {"code": "server_is_overloaded"}, "transient"),
        (by_openai, {"code": "insufficient_quota", "type": "rate_limit_error"}, "permanent"),
        (by_anthropic, {"type": "timeout_error"}, "transient"),
        (by_anthropic, {"type": "api_error"}, "transient"),
        (by_anthropic, {"type": "billing_error"}, "permanent"),
    ],
)
def test_an_error_in_mid_stream_has_the_class_of_its_code(server, client, error, wanted):
    event = f"event: error\ndata: {json.dumps({'error': error})}\n\n".encode()
    assert server.class_of(functools.partial(client, stream=True), 200, event, EVENTS) == wanted


@pytest.mark.parametrize(
    ("client", "status", "body", "headers", "wanted"),
    [
        (by_openai, 409, None, {}, "transient"),
        (by_stripe, 409, None, {}, "transient"),
        (by_requests, 409, None, {}, "permanent"),
        (by_anthropic, 400, None, {"x-should-retry": "true"}, "transient"),
        (by_anthropic, 500, None, {"x-should-retry": "false"}, "permanent"),
        (by_stripe, 500, None, {"Stripe-Should-Retry": "false"}, "permanent"),
        (by_stripe, 429, None, {"Stripe-Should-Retry": "false"}, "rate_limited"),
        (by_stripe, 400, said("no", code="rate_limit"), {}, "rate_limited"),
    ],
)
def test_a_server_s_advice_is_taken(server, client, status, body, headers, wanted):
    assert server.class_of(client, status, body, headers) == wanted


@asking(by_requests, *GEMINI, LITELLM)
def test_gemini_tells_its_limits_apart_in_the_body(server, ask):
    def limited(quota):
        details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "14.5s"}]
        return said("You exceeded your current quota", code=429, status="RESOURCE_EXHAUSTED", details=details)

    ask = functools.partial(ask, model="gemini/m") if ask is by_litellm else ask
    error = server.error(ask, 429, limited("GenerateRequestsPerMinutePerProjectPerModel-FreeTier"))
    assert (classify(error), retry_after_seconds(error, 0)) == ("rate_limited", 14.5)
    assert server.class_of(ask, 429, limited("GenerateRequestsPerDayPerProjectPerModel-FreeTier")) == "permanent"
    full = said("The input token count (9) exceeds the maximum number of tokens allowed (8).", code=400)
    assert server.class_of(ask, 400, full) == "context_overflow"


def aws_event(code, message):
    fields = {":message-type": "exception", ":exception-type": code}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps({"message": message}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    event = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return event + struct.pack(">I", zlib.crc32(event))


@pytest.mark.parametrize(
    ("status", "code", "message", "wanted"),
    [
        (400, "ThrottlingException", "Too many tokens, please wait before trying again.", "rate_limited"),
        (429, "ThrottlingException", "Too many tokens per day, please wait before trying again.", "permanent"),
        (400, "ServiceQuotaExceededException", "no", "permanent"),
        (400, "ValidationException", "Input is too long for requested model.", "context_overflow"),
        (400, "ValidationException", "Malformed input request", "permanent"),
        (424, "ModelStreamErrorException", "no", "transient"),
        (503, "ServiceUnavailableException", "no", "transient"),
    ],
)
def test_bedrock_s_code_gives_the_class_before_and_in_a_stream(server, status, code, message, wanted):
    def streamed(url):
        list(aws("bedrock-runtime", url, 60).converse_stream(modelId="m", messages=[])["stream"])

    assert server.class_of(by_bedrock, status, {"message": message}, {"x-amzn-errortype": code}) == wanted
    assert server.class_of(streamed, 200, aws_event(code[0].lower() + code[1:], message)) == wanted


def test_aws_s_codes_are_retried_as_botocore_retries_them(server):
    from botocore.retries import standard

    def class_of(code):
        return server.class_of(by_bedrock, 400, {"message": "no"}, {"x-amzn-errortype": code})

    codes = standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    codes = [*codes, *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES]
    assert {*map(class_of, codes)} == {"rate_limited", "transient"}
    assert class_of("LimitExceeded") == "permanent"  # IAM's word for a fixed quota


def test_a_stored_aws_error_is_caught_though_another_client_has_a_class_of_its_name(server):
    error = server.error(by_bedrock, 429, {"message": "no"}, {"x-amzn-errortype": "ThrottlingException"})
    assert aws("bedrock-agent-runtime", server.url).exceptions.ThrottlingException is not type(error)
    back = Codec().load_error(Codec().store_error(error))
    assert isinstance(back, type(error)) and back.response["Error"]["Code"] == "ThrottlingException"
    codec = Codec()
    assert isinstance(codec.load_error(codec.store_error(back)), type(error))


def by_mcp(url, timeout=60):
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client

    async def connect():
        async with streamable_http_client(url) as streams, ClientSession(*streams[:2], timeout) as session:
            await session.initialize()

    asyncio.run(connect())


def test_the_mcp_client_s_groups_have_their_members_class(server):
    errors = [server.error(by_mcp, status) for status in (DROPPED, SILENT, 502, 404)]
    assert all(isinstance(error, ExceptionGroup) for error in errors)
    assert [*map(classify, errors)] == ["transient", "transient", "transient", "permanent"]
    refusal = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32000, "message": "no"}}
    assert server.class_of(by_mcp, 400, refusal) == "permanent"
    for error in errors:
        back = Codec().load_error(Codec().store_error(error))
        assert isinstance(back, ExceptionGroup) and type(back.exceptions[0]) is type(error.exceptions[0])


def test_a_group_is_retried_only_if_every_member_would_be(server):
    soon, late = (server.error(by_requests, 429, None, {"Retry-After": seconds}) for seconds in "29")
    group = ExceptionGroup("", [soon, ExceptionGroup("", [TimeoutError(), late])])
    assert (classify(group), retry_after_seconds(group, 0)) == ("rate_limited", 9)
    assert classify(ExceptionGroup("", [group, KeyError()])) == "permanent"
    circular = ExceptionGroup("", [member := KeyError()])
    member.__cause__ = circular
    assert (classify(circular), retry_after_seconds(circular, 0)) == ("permanent", None)


def test_an_error_that_several_groups_share_keeps_its_class():
    shared = TimeoutError()  # as when tasks await one future
    first, second = ExceptionGroup("", [shared]), ExceptionGroup("", [shared])
    assert classify(ExceptionGroup("", [first, second, ExceptionGroup("", [first])])) == "transient"


def test_a_bug_that_is_raised_from_its_own_group_is_not_retried():
    bug = KeyError()
    bug.__cause__ = ExceptionGroup("", [bug, TimeoutError()])
    assert (classify(bug), classify(ExceptionGroup("", [bug]))) == ("permanent", "permanent")


def test_a_step_whose_task_group_lost_a_connection_is_tried_again():
    app, tries = waypost.App("shop", store="memory:"), []

    async def connect():
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionResetError

    @app.step(retries=waypost.Retry(first=0))
    async def fetch():
        async with asyncio.TaskGroup() as group:
            group.create_task(connect())
        return len(tries)

    @app.workflow
    async def main():
        return await fetch()

    assert asyncio.run(main.run("r")) == 2


def test_postgres_s_passing_failures_are_transient(postgres):
    import psycopg

    def class_of(*statements, url=None, **options):
        with pytest.raises(psycopg.Error) as caught, psycopg.connect(url or postgres.url(), **options) as connection:
            for statement in statements:
                connection.execute(statement)
        assert type(Codec().load_error(Codec().store_error(caught.value))) is type(caught.value)
        return classify(caught.value)

    states = dict.fromkeys(["40001", "40P01", "55P03"], "transient") | dict.fromkeys(["23505", "53100"], "permanent")
    assert {state: class_of(f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$") for state in states} == states
    assert class_of("SELECT pg_terminate_backend(pg_backend_pid())") == "transient"
    assert class_of("SET statement_timeout = 1", "SELECT pg_sleep(60)") == "transient"
    assert class_of("SELEC") == class_of(dbname="missing") == class_of(user="nobody") == "permanent"
    assert class_of(sslmode="requier") == "permanent"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert class_of(url=f"postgresql://127.0.0.1:{unused.getsockname()[1]}/x") == "transient"
