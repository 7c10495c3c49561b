"""The demo's refund agent without Waypost."""

import inspect
import sys

from waypost._demo import agent, bank


def refund(order_id: str) -> None:
    get_order, decide = inspect.unwrap(agent.get_order), inspect.unwrap(agent.decide)
    plan = decide(get_order(order_id))
    print(f"agent: tells the bank to pay {plan['cents']} cents", flush=True)
    bank.ask(agent.BANK, "transfer", order_id=order_id, **plan)


if __name__ == "__main__":
    refund(sys.argv[1])
