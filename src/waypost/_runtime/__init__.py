"""Runs workflows, steps and effects.

The engine is written once, as coroutines that do all their waiting through a `Driver`. The driver for `async def`
suspends; the driver for `def` blocks, so under it the same coroutines run straight through with no event loop.
"""
