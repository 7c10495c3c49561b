"""Conversations with media, usage, images from tools and poor summaries, which stop halfway to wait for a message.

Run with the code of release 0.1.0, and tests/ on the path, this file saves saved.zip: the store at that halfway point,
and the digests of the requests that the release went on to make.
"""

import base64
import getpass
import hashlib
import json
import socket
import tempfile
import zipfile
from contextlib import chdir, suppress
from pathlib import Path

import waypost

from support.canned_models import FORMATS, body, client, is_summary, messages_of

PNG = b"\x89PNG\r\n\x1a\n" + bytes(900)
FILE = {"type": "input_file", "file_data": "data:application/pdf;base64," + base64.b64encode(bytes(900)).decode()}


def declare(app, requests):
    """Returns a function that takes each run as far as it goes, and gives the results."""

    def note(request):
        requests.append(hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16])

    def model(format):
        def answer(request):
            note(messages := messages_of(request))
            if is_summary(request):
                return body(format, "So far, so good. " * 99)
            if str(messages[-1].get("content")).endswith("Look. '}]"):
                return body(format, None, [("photograph", {}), ("fetch_message", {"message": 0})], read=3000)
            return body(format, "It is torn.", read=900)

        return client(format, answer)

    @app.step
    def photograph() -> bytes:
        return PNG

    loops = {each: app.tool_loop(model(each), model="m", tools=[photograph], name=each) for each in FORMATS}

    @app.step
    def reply(chat: waypost.Conversation) -> dict:
        note(chat.window())
        return {"role": "assistant", "content": "Yes.", "usage": {"input_tokens": 3000}}

    @app.step
    def summarise(request: str) -> str:
        note(request)
        return "Later." if Path("resumed").exists() else ""

    @app.workflow
    def talk(format: str, is_opened: bool) -> list:
        if is_opened:
            chat = waypost.Conversation.open_sync(format, format, budget=2500)
        else:
            chat = waypost.Conversation(format, budget=2500)
        for turn in range(6):
            if turn == 3:
                waypost.receive_sync("more")
            chat.append({"role": "user", "content": [FILE, {"type": "text", "text": f"{turn}: Look. " * 30}]})
            loops[format](chat)
            chat.append({"role": "user", "content": "Sure? " * 400})
            chat.append(chat.ask_sync(reply, summarise=summarise))
        return chat.window()

    def go():
        results = {}
        for format, is_opened in zip(FORMATS, [False, True, False], strict=True):
            with suppress(waypost.RunWaiting):
                results[format] = talk.run(format, format, is_opened)
        return results

    return go


def resume():
    Path("resumed").touch()
    with waypost.Client("state.db") as store:
        for format in FORMATS:
            store.send(format, "more")
    app, requests = waypost.App("talks", store="state.db"), []
    try:
        return {"results": declare(app, requests)(), "requests": requests}
    finally:
        app.close()


if __name__ == "__main__":
    socket.gethostname, getpass.getuser = lambda: "host", lambda: "user"
    saved = zipfile.ZipFile(Path(__file__).resolve().with_name("saved.zip"), "w", zipfile.ZIP_LZMA)
    with saved, tempfile.TemporaryDirectory() as directory, chdir(directory):
        declare(app := waypost.App("talks", store="state.db"), [])()
        app.close()
        saved.write("state.db")
        saved.writestr("expected.json", json.dumps(resume()))
