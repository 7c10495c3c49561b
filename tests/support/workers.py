"""Starts runs and workers, and reads what they have done."""

import asyncio

import waypost

from support.project import finish


def statuses(project):
    with project.client() as client:
        return {run.run: run.reason or run.status for run in client.list()}


def drain(agent, **options):
    asyncio.run(waypost.Worker(agent.app, **options).run(drain=True))


def start(workflow, *ids):
    for run_id in ids:
        finish(workflow.start(run_id, run_id))


def spawn_worker(project, *options):
    return project.spawn("-m", "waypost", "worker", "agent.py", *options)


def workforce(project):
    with project.client() as client:
        return client.workers()
