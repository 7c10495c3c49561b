"""One order flow written twice: orchestrated by a saga, and choreographed by emits. An order of 0 cents is declined.

waypost run order_flow.py:orchestrated --id one --input '{"order": {"id": "A", "cents": 500}}'
waypost run order_flow.py:choreographed --id two --input '{"order": {"id": "B", "cents": 0}}'
waypost worker order_flow.py --drain
waypost crashtest order_flow.py:orchestrated --input '{"order": {"id": "C", "cents": 0}}' --reset reset --check undone
waypost crashtest order_flow.py:choreographed --input '{"order": {"id": "C", "cents": 0}}' --reset reset --check undone
"""

from dataclasses import dataclass
from pathlib import Path

import waypost

app = waypost.App("orders")
WORLD = Path("world.txt")  # stands in for services that deduplicate by key


@dataclass
class Order:
    id: str
    cents: int


def call_service(action: str) -> None:
    with WORLD.open("a+") as world:
        world.seek(0)
        if waypost.idempotency_key() not in world.read():
            print(action, waypost.idempotency_key(), file=world)


@app.effect(idempotent=True)
async def reserve(order: Order) -> None:
    call_service("reserve")


@app.effect(idempotent=True)
async def release(order: Order) -> None:
    call_service("release")


@app.effect(idempotent=True, once_per="{order.id}")
async def charge(order: Order) -> bool:
    call_service("charge" if order.cents else "decline")
    return order.cents > 0


@app.effect(idempotent=True)
async def ship(order: Order) -> None:
    call_service("ship")


# Orchestrated: one workflow knows the whole flow, and the saga undoes the reservation.


class Declined(Exception):
    pass


@reserve.undo(idempotent=True)
async def _(order: Order) -> None:
    call_service("release")


@app.workflow
async def orchestrated(order: Order) -> str:
    try:
        async with waypost.saga():
            await reserve(order)
            if not await charge(order):
                raise Declined
            await ship(order)
    except Declined:
        return "declined"
    return "shipped"


# Choreographed: each workflow knows one stage, and the compensation is one more listener.


@app.workflow
async def choreographed(order: Order) -> None:
    await reserve(order)
    await waypost.emit("reserved", order)


@app.workflow(on="reserved")
async def billing(order: Order) -> None:
    await waypost.emit("charged" if await charge(order) else "declined", order)


@app.workflow(on="charged")
async def shipping(order: Order) -> None:
    await ship(order)


@app.workflow(on="declined")
async def restocking(order: Order) -> None:
    await release(order)


def reset() -> None:
    WORLD.unlink(missing_ok=True)


def undone() -> None:
    assert WORLD.read_text().split()[::2] == ["reserve", "decline", "release"]
