"""What `waypost doctor` says about a PostgreSQL server."""

from collections.abc import Iterator

from waypost._store.interface import Transaction
from waypost._store.postgres import services

# A sender of logical replication has a database, and a standby's has none. Any user may see this much.
_STANDBYS = "SELECT count(*) FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL"
_IS_AURORA = (
    "SELECT to_regprocedure('pg_catalog.aurora_version()') IS NOT NULL "  # which some versions leave out of the catalog
    "OR EXISTS (SELECT FROM pg_settings WHERE starts_with(name, 'apg_'))"
)


def warnings(tx: Transaction, has_timelines: bool) -> Iterator[str]:
    def setting(name: str) -> str:
        return str(tx.execute("SELECT current_setting(?)", (name,)).fetchone()[0])

    synchronous = setting("synchronous_standby_names") if setting("synchronous_commit") != "local" else ""
    # Neon and Aurora commit to a storage service, and do not recover from the server's own disk.
    is_neon = synchronous == "walproposer"
    has_own_storage = is_neon or tx.execute(_IS_AURORA).fetchone()[0]
    for name in ("fsync", "full_page_writes"):
        if setting(name) == "off" and not has_own_storage:
            yield f"PostgreSQL has {name} off, so a power cut can lose or damage what it has confirmed."
    if setting("autovacuum") == "off":
        yield "PostgreSQL has autovacuum off, so the space of pruned records is not used again."
    if has_own_storage or not has_timelines:
        yield (
            "This server may not reveal that it was restored to an earlier point, or that a replica was promoted; "
            "after either, run `waypost hold` before any worker starts."
        )
    if not synchronous and tx.execute(_STANDBYS).fetchone()[0]:
        service = services.recognised(tx.execute(services.ADMINS).fetchall())
        fix = "make a standby synchronous"
        if service:
            fix = f"on {service.name}, rely on its {service.availability} rather than promote a read replica"
        yield (
            "PostgreSQL replicates asynchronously, so a failover can lose commits, after which new effects wait for a "
            f"person to confirm that they were not sent; {fix}."
        )
