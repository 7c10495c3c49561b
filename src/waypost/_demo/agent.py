"""The demo's refund agent."""

import os
from typing import Any

import waypost
from waypost._demo import bank, model

app = waypost.App("refunds")
BANK = os.environ.get("WAYPOST_DEMO_BANK", "")


@app.step
def get_order(order_id: str) -> Any:
    print(f"agent: reads order {order_id}", flush=True)
    return bank.ask(BANK, "order", order_id=order_id)


@app.step
def decide(order: Any) -> Any:
    plan = model.plan(order)
    print(f"agent: asks the model, which says to refund {plan['cents']} cents as {plan['reference']}", flush=True)
    return plan


@app.effect(once_per="{order_id}", ignore=["reference"], needs_approval=lambda order_id: order_id.startswith("BIG"))
def pay(order_id: str, cents: int, reference: str) -> Any:
    print(f"agent: tells the bank to pay {cents} cents", flush=True)
    key = waypost.idempotency_key()
    return bank.ask(BANK, "transfer", order_id=order_id, cents=cents, reference=reference, key=key)


@pay.guard
def _(order_id: str) -> None:
    print("agent: checks that the order has not changed", flush=True)
    get_order.unchanged(order_id)


@pay.lookup
def _() -> waypost.Happened[Any] | None:
    print("agent: asks the bank whether that payment arrived", flush=True)
    receipt = bank.ask(BANK, "find", key=waypost.idempotency_key())
    return waypost.Happened(receipt) if receipt else None


@app.workflow
def refund(order_id: str) -> Any:
    order = get_order(order_id)
    if order["disputed"]:
        return "not refunded: the customer's bank is already taking the money back"
    plan = decide(order)
    return pay(order_id, plan["cents"], plan["reference"])
