"""Deploys in one process: each is a new App on the same store."""

from dataclasses import make_dataclass

import pytest

import waypost


class Deploys:
    def __init__(self, path):
        self.store, self.done, self.app = str(path / "runs.db"), [], None

    def new(self, **options):
        self.close()
        self.app = waypost.App("shop", store=self.store, patience=0.05, **options)
        return self.app

    def close(self):
        if self.app:
            self.app.close()

    def client(self):
        return waypost.Client(self.store)

    def waits(self, workflow, *args):
        with pytest.raises(waypost.RunWaiting):
            workflow.run("r", *args)

    def go(self):
        with self.client() as client:
            client.send("r", "go", None)

    def finish(self, workflow, *args):
        self.go()
        return workflow.run("r", *args)

    def blocks(self, workflow, *args):
        with pytest.raises(waypost.RunBlocked) as blocked:
            workflow.resume("r") if not args else workflow.run("r", *args)
        return str(blocked.value)


def order_class(*added, style="dataclass", cents=int):
    fields = [("cents", cents, 0), *added, ("note", str, "")]
    if style == "pydantic":
        pydantic = pytest.importorskip("pydantic")
        return pydantic.create_model("Order", **{name: (kind, default) for name, kind, default in fields})
    return make_dataclass("Order", fields, namespace={"__module__": __name__})
