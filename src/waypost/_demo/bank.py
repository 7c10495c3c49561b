"""A small shop and bank, served on loopback. It pays whatever it is told to, as often as it is told to."""

import json
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Bank:
    def __init__(self) -> None:
        self._payments: list[dict[str, Any]] = []
        self._disputed: set[str] = set()
        self._stalling = False

    def order(self, order_id: str) -> dict[str, Any]:
        cents = 90_000 if order_id.startswith("BIG") else 5000
        return {"cents": cents, "disputed": order_id in self._disputed, "complaint": "It arrived in pieces."}

    def chargeback(self, order_id: str) -> None:
        self._disputed.add(order_id)

    def transfer(self, order_id: str, cents: int, reference: str, key: str | None = None) -> dict[str, Any]:
        payment = {"id": f"P{len(self._payments) + 1}", "order_id": order_id, "cents": cents, "reference": reference}
        self._payments.append(payment | {"key": key})
        if self._stalling:
            self._stalling = False
            print("committed", flush=True)
            threading.Event().wait()
        return payment

    def find(self, key: str) -> dict[str, Any] | None:
        found = next((payment for payment in self._payments if payment["key"] == key), None)
        return found and {name: value for name, value in found.items() if name != "key"}

    def ledger(self, order_id: str) -> list[dict[str, Any]]:
        return [payment for payment in self._payments if payment["order_id"] == order_id]

    def stall(self) -> None:
        """The next transfer is committed and announced on stdout, but never answered."""
        self._stalling = True


def ask(url: str, action: str, **arguments: Any) -> Any:
    with _DIRECT.open(f"{url}/{action}", json.dumps(arguments).encode(), timeout=60) as reply:
        return json.load(reply)


def serve() -> None:
    bank = Bank()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            action = self.path.strip("/")
            if action.startswith("_") or not hasattr(bank, action):
                self.send_error(404)
                return
            answer = getattr(bank, action)(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()  # ends with the demo, however that ends


if __name__ == "__main__":
    serve()
