"""`waypost mcp serve`, through the official client."""

import asyncio
import os
import re
import sys

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import waypost

from support import shop
from support.mcp_client import client_of
from support.programs import program
from support.project import ended

SERVE = ["-m", "waypost", "mcp", "serve", "agent.py"]


@program
def served(app, shop):
    print("loading")
    FRESH = waypost.Contract(max_lag=0)
    facts = app.memory("facts")

    @app.view(shop["customers"])
    def customers(customer):
        return customer

    @app.workflow
    def main():
        return "done"

    return FRESH, facts


@pytest.fixture
def agent(sync_project):
    shop.create()
    agent = sync_project.load(shop.sources, shop.orders_view, served)
    for user in ("ann", "bob"):
        agent.facts.put_sync(("users", user), "drink", f"{user} likes tea")
        agent.main.run(user)
    return agent


def serving(project, *options):
    return client_of(project, *SERVE, *options)


def test_it_serves_what_it_was_given_and_nothing_else(sync_project, agent):
    options = ["--view", "orders", "--contract", "FRESH", "--run", "ann"]
    options += ["--memory", "facts:users/ann", "--write-memory", "facts:notes"]

    async def talk():
        async with serving(sync_project, *options) as client:

            async def ask(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                return f"refused: {result.content[0].text}" if result.is_error else result.structured_content or result

            hints = {tool.name: tool.annotations.read_only_hint for tool in (await client.list_tools()).tools}
            reading = ["read_view", "find_in_view", "search_memory", "get_memory", "brief"]
            assert hints == dict.fromkeys(reading, True) | {"put_memory": False}
            with waypost.Maintainer(agent.app):
                seen = await ask("read_view", view="orders", key="W1")
                found = await ask("find_in_view", view="orders", where={"status": "paid"})
            assert (seen["value"]["cents"], sorted(seen["freshness"])) == (2300, ["billing", "shop"])
            assert (seen["identity"], seen["conflicts"]) == (None, {})
            assert [each["key"] for each in found["entities"]] == ["W1", "W2"]
            assert "Lagging" in await ask("read_view", view="orders", key="W1")

            hits = (await ask("search_memory", scope="facts:users/ann", query="tea"))["memories"]
            assert [hit["value"] for hit in hits] == ["ann likes tea"]
            assert await ask("put_memory", scope="facts:notes", key="k", value={"a": 1}) == {"version": 1}
            assert "Conflict" in await ask("put_memory", scope="facts:notes", key="k", value=2, expected=0)
            assert (await ask("get_memory", scope="facts:notes", key="k"))["memory"]["value"] == {"a": 1}
            assert "Run ann (main) is completed" in (await ask("brief", run="ann")).content[0].text

            for refused in (
                await ask("read_view", view="customers", key=1),
                await ask("search_memory", scope="facts:users/bob"),
                await ask("put_memory", scope="facts:users/ann", key="drink", value="gin"),
                await ask("brief", run="bob"),
                await ask("approve", run="ann", call=1),
            ):
                assert refused.startswith("refused")

    asyncio.run(talk())
    assert agent.facts.get_sync(("users", "ann"), "drink") == "ann likes tea"


def test_it_serves_nothing_by_default(sync_project, agent):
    server = StdioServerParameters(command=sys.executable, args=SERVE, env=os.environ | sync_project.environment)

    async def tools():
        async with Client(server) as client:
            return (await client.list_tools()).tools

    assert asyncio.run(tools()) == []


@pytest.mark.parametrize(
    ("option", "value", "words"), [("--view", "order", "no view named order"), ("--memory", "facts", "one scope")]
)
def test_a_wrong_name_is_refused_at_the_start(sync_project, agent, option, value, words):
    assert words in sync_project.waypost("mcp", "serve", "agent.py", option, value, exits=2).err


def test_text_that_is_no_unicode_does_not_end_the_server(sync_project, agent):
    agent.facts.put_sync(("notes",), "cut", "half \ud83d")

    async def read():
        async with serving(sync_project, "--memory", "facts:notes") as client:
            return await asyncio.wait_for(client.call_tool("search_memory", {"scope": "facts:notes"}), 60)

    assert asyncio.run(read()).structured_content["memories"][0]["value"] == "half \ufffd"


def test_a_name_that_two_apps_have_is_refused(sync_project):
    @program
    def two_apps(app):
        facts = app.memory("facts")
        staff = waypost.App("staff")
        private = staff.memory("facts")
        return facts, private

    sync_project.load(two_apps)
    refused = sync_project.waypost("mcp", "serve", "agent.py", "--write-memory", "facts:notes", exits=2)
    assert "each have a memory named facts" in refused.err


def test_over_http_a_token_gets_what_its_role_and_limits_allow(sync_project, agent):
    with sync_project.client() as admin:
        viewer, operator = (admin.create_token(role, role=role) for role in ("viewer", "operator"))
        limited = admin.create_token("limited", role="operator", memories=[["facts", "users", "ann"]])
    options = ["--view", "orders", "--run", "ann", "--memory", "facts:users/ann", "--write-memory", "facts:notes"]
    server = sync_project.spawn(*SERVE, *options, "--http", "--port", "0", "--url", "https://mcp.test")
    url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line.decode())))
    assert url.startswith("http://127.0.0.1:")

    async def use(token, mode):
        async with (
            httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            names = {tool.name for tool in (await client.list_tools()).tools}
            entry = {"scope": "facts:notes", "key": "k"}
            put, got = (
                await client.call_tool("put_memory", entry | {"value": 1}),
                await client.call_tool("get_memory", entry),
            )
            return names, not put.is_error, not got.is_error

    memory = {"search_memory", "get_memory"}
    reading = memory | {"read_view", "find_in_view", "brief"}
    assert asyncio.run(use(limited, "auto")) == (memory, False, False)
    assert asyncio.run(use(viewer, "legacy")) == (reading, False, True)
    assert agent.facts.get_sync(("notes",), "k") is None
    assert asyncio.run(use(operator, "auto")) == (reading | {"put_memory"}, True, True)

    with httpx2.Client(headers={"authorization": f"Bearer {viewer}"}) as http:
        assert http.post(url, headers={"authorization": "none"}).status_code == 401
        assert http.post(url, headers={"origin": "https://example.invalid"}).status_code == 403
        assert http.post(url, headers={"host": "example.invalid"}).status_code == 400
        ping, proxied = (
            {"jsonrpc": "2.0", "id": 1, "method": "ping"},
            {"host": "mcp.test", "origin": "https://mcp.test"},
        )
        assert http.post(url, json=ping, headers=proxied).json()["result"] == {}
        assert (http.get(url).status_code, http.post(url.replace("/mcp", "/sign-in")).status_code) == (405, 404)
        with sync_project.client() as admin:
            admin.revoke_token("viewer")
        assert http.post(url).status_code == 401
    server.terminate()
    assert "sign-in" not in ended(server).err
