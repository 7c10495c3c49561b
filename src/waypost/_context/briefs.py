"""`waypost.brief`: the current run's brief."""

from waypost._errors import UsageError
from waypost._journal import briefs
from waypost._policy.retries import whole_number
from waypost._runtime.extension import ASYNC, BLOCKING, Driver, in_workflow, recorded
from waypost._store.interface import Transaction
from waypost._store.queries import reports


async def _brief(driver: Driver, budget: int) -> str:
    caller, budget = in_workflow("waypost.brief"), whole_number(budget, "budget=", least=1)
    execution = caller.execution

    def work(tx: Transaction) -> dict[str, str]:
        try:
            return {"brief": briefs.brief(reports.load(tx, execution.store, execution.run_id, whole=True), budget)}
        except UsageError as refusal:
            return {"refusal": str(refusal)}

    found: dict[str, str] = await recorded(driver, caller, "brief", {"budget": budget}, work, writes=False)
    if "refusal" in found:
        raise UsageError(found["refusal"])
    return found["brief"]


async def brief(budget: int = briefs.BUDGET) -> str:
    """The run so far, within `budget` tokens: its notes, and what is done, undone, in doubt, waiting and failed."""
    return await _brief(ASYNC, budget)


def brief_sync(budget: int = briefs.BUDGET) -> str:
    """`brief` for a plain `def`."""
    return BLOCKING.run(_brief(BLOCKING, budget))
