"""What the fence makes of each kind of reply. The SDK has no server for tasks, so this one follows a script."""

import json
import queue

import pytest
from mcp import types

from support.mcp_fence import Fenced, state_of

KEYED = 'key = ["order"]\n'
LENIENT = "error_means_nothing_happened = true"
PAID = {"content": [{"type": "text", "text": "paid"}]}
QUESTION = {"resultType": "input_required", "requestState": "sure?"}
URL = {"mode": "url", "elicitationId": "e", "url": "https://example.invalid/connect?state=hush", "message": "Sign in"}
SIGN_IN = {"error": {"code": -32042, "message": "Sign in first.", "data": {"elicitations": [URL]}}}
TIMES = {"taskId": "T1", "createdAt": "2026-01-01T00:00:00Z", "lastUpdatedAt": "2026-01-01T00:00:00Z"}
EXTENDED = TIMES | {"ttlMs": None, "pollIntervalMs": 1, "status": "working"}
CORE = TIMES | {"ttl": None, "pollInterval": 1, "status": "working"}
HANDLE = {"result": {"resultType": "task", **EXTENDED}}
TAKES_TASKS = {"io.modelcontextprotocol/clientCapabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}}


@pytest.fixture(autouse=True)
def project(sync_project):
    return sync_project


class Scripted:
    """Answers the calls with `replies` in turn, and any other method from `answers`."""

    identity = ("scripted",)

    def __init__(self, *replies, task=EXTENDED):
        tool = {"name": "pay", "inputSchema": {"properties": {"order": {}}}, "execution": {"taskSupport": "optional"}}
        self.answers = {"tools/list": {"result": {"tools": [tool]}}, "tasks/get": {"result": task}}
        self.calls, self._replies, self._lines = [], iter(replies), queue.SimpleQueue()

    def open(self):
        pass

    def send(self, line):
        message = json.loads(line)
        if is_call := message["method"] == "tools/call":
            self.calls.append(message["params"])
        response = {"id": message["id"], **(next(self._replies) if is_call else self.answers[message["method"]])}
        self._lines.put((json.dumps(response).encode(), response))

    def messages(self):
        return iter(self._lines.get, None)

    def close(self):
        self._lines.put(None)
        return 0

    def report(self, **state):
        self.answers["tasks/get"] = {"result": self.answers["tasks/get"]["result"] | state}


@pytest.mark.parametrize(("rule", "meta"), [("", {}), (KEYED, {}), ("", {"waypost/call-id": "c"})])
def test_a_sign_in_reaches_the_client_and_the_next_try_is_sent(project, rule, meta):
    with Fenced(Scripted(SIGN_IN, {"result": PAID}), rule) as fence:
        assert fence.pay(_meta=meta)["error"] == SIGN_IN["error"]
        assert fence.pay(_meta=meta)["result"]["content"] == PAID["content"]
    assert b"hush" not in project.stored_bytes()


def test_the_try_after_a_sign_in_keeps_the_idempotency_key():
    with Fenced(server := Scripted(SIGN_IN, {"result": PAID}), 'idempotent = { seconds = 99, meta = "k" }') as fence:
        assert fence.pay()["error"]["data"] == SIGN_IN["error"]["data"]
        assert state_of(fence.pay()["result"]) == "done"
    assert server.calls[0]["_meta"]["k"] == server.calls[1]["_meta"]["k"]


def test_a_sign_in_after_the_tool_has_begun_is_a_doubt():
    with Fenced(Scripted({"result": QUESTION}, SIGN_IN)) as fence:
        fence.pay()
        assert fence.pay(requestState="sure?")["error"]["data"] == SIGN_IN["error"]["data"]
        assert state_of(fence.pay()["result"]) == "in_doubt"


@pytest.mark.parametrize("code", [-32020, -32021, -32022, -32042])
def test_an_error_that_a_client_acts_on_keeps_its_code_and_frees_nothing(code):
    with Fenced(Scripted({"error": {"code": code, "message": "no", "data": {"a": 1}}})) as fence:
        error = fence.pay()["error"]
        assert (error["code"], error["data"], "may or may not" in error["message"]) == (code, {"a": 1}, True)
        assert state_of(fence.pay()["result"]) == "in_doubt"


def test_a_version_that_the_server_refuses_is_passed_on():
    server = Scripted()
    server.answers["tools/list"] = refusal = {"error": {"code": -32022, "message": "no", "data": {"supported": []}}}
    with Fenced(server) as fence:
        assert fence.pay()["error"] == refusal["error"]


def test_a_call_that_a_shutdown_cut_short_is_a_doubt_whatever_the_file_says():
    with Fenced(Scripted(reply := {"error": {"code": -32000, "message": "Connection closed"}}), LENIENT) as fence:
        about = fence.pay()["result"]["_meta"]["waypost/call"]
    assert (about["state"], about["reply"]) == ("in_doubt", reply)


def test_a_result_of_an_unknown_extension_is_passed_on_and_stays_in_doubt():
    with Fenced(Scripted({"result": {"resultType": "voucher", "code": 7}})) as fence:
        first = fence.pay()["result"]
        assert (first["resultType"], first["code"], state_of(fence.pay()["result"])) == ("voucher", 7, "in_doubt")


def test_a_task_is_one_call_until_its_result_is_fetched():
    with Fenced(server := Scripted(HANDLE, {"result": PAID})) as fence:
        assert fence.pay(_meta=TAKES_TASKS)["result"] == HANDLE["result"]
        assert state_of(fence.pay(_meta=TAKES_TASKS)["result"]) == "sending"
        server.report(status="input_required", inputRequests={"q": {}})
        assert fence.ask("tasks/get", taskId="T1")["result"]["inputRequests"] == {"q": {}}
        server.answers["tasks/update"] = {"result": {}}
        assert fence.ask("tasks/update", taskId="T1", inputResponses={"q": {}})["result"] == {}
        server.report(status="completed", result=PAID)
        ended = fence.ask("tasks/get", taskId="T1")["result"]
        assert (ended["status"], ended["result"]["content"], len(server.calls)) == ("completed", PAID["content"], 1)
        assert state_of(ended["result"]) == "done"
        assert fence.pay()["result"]["_meta"]["waypost/call"]["sent"]


@pytest.mark.parametrize(("rule", "meta"), [(KEYED, {}), ("", {"waypost/call-id": "c"})])
def test_a_repeat_gets_the_same_task_and_the_outcome_is_kept_with_no_poll_from_the_client(rule, meta):
    with Fenced(server := Scripted(HANDLE), rule) as fence:
        assert [fence.pay(_meta=TAKES_TASKS | meta)["result"] for _ in range(2)] == [HANDLE["result"]] * 2
        server.report(status="completed", result=PAID)
    with Fenced(Scripted(), rule) as fence:
        assert fence.pay(_meta=meta)["result"]["content"] == PAID["content"]


@pytest.mark.parametrize(
    ("rule", "report"),
    [
        ("", {"result": EXTENDED | {"status": "failed", "error": {"code": -32603, "message": "broke"}}}),
        ("", {"result": EXTENDED | {"status": "failed", **SIGN_IN}}),
        ("", {"result": EXTENDED | {"status": "completed", "result": PAID | {"isError": True}}}),
        (LENIENT, {"result": EXTENDED | {"status": "cancelled"}}),
        (LENIENT, {"result": EXTENDED}),
        (LENIENT, {"error": {"code": -32602, "message": "no such task"}}),
    ],
    ids=["failed", "sign-in", "error", "cancelled", "left running", "forgotten"],
)
def test_a_task_that_does_not_succeed_is_a_doubt(rule, report):
    with Fenced(server := Scripted(HANDLE), rule) as fence:
        server.answers["tasks/get"] = report
        fence.pay(_meta=TAKES_TASKS)
    with Fenced(Scripted(), rule) as fence:
        assert state_of(fence.pay()["result"]) == "in_doubt"


def test_a_client_that_asks_for_a_task_always_gets_one():
    with Fenced(server := Scripted({"result": {"task": CORE}}, task=CORE), KEYED) as fence:
        assert fence.pay(task={})["result"] == {"task": CORE}
        server.answers["tasks/result"] = {"result": PAID}
        server.report(status="completed")
        assert fence.ask("tasks/result", taskId="T1")["result"]["content"] == PAID["content"]

        own = types.CreateTaskResult.model_validate(fence.pay(task={})["result"]).task.task_id
        assert types.GetTaskResult.model_validate(fence.ask("tasks/get", taskId=own)["result"]).status == "completed"
        assert fence.ask("tasks/cancel", taskId=own)["error"]["code"] == -32602
        result = fence.ask("tasks/result", taskId=own)["result"]
        assert (result["content"], len(server.calls)) == (PAID["content"], 1)
        assert result["_meta"]["io.modelcontextprotocol/related-task"] == {"taskId": own}


def test_a_result_that_has_expired_is_no_refusal():
    with Fenced(server := Scripted({"result": {"task": CORE}}, task=CORE | {"status": "completed"}), LENIENT) as fence:
        server.answers["tasks/result"] = {"error": {"code": -32602, "message": "expired"}}
        fence.pay(task={})
    with Fenced(Scripted(), LENIENT) as fence:
        assert "task T1" in fence.pay()["result"]["content"][0]["text"]
