"""Recognises managed PostgreSQL services, so that advice names what their users can change.

No user of these is a superuser, and none can run ALTER SYSTEM. The service affects only the wording of advice.
"""

from typing import NamedTuple


class Service(NamedTuple):
    name: str
    admin: str
    """The role that stands in for a superuser, by which the service is recognised."""
    settings: str
    """Where its settings are changed."""
    logical: str
    """How to turn logical decoding on."""
    availability: str
    """Its option for a standby that has every commit."""
    replication: str = "ALTER ROLE {role} REPLICATION;"


_SERVICES = (
    Service(
        "Amazon RDS or Aurora",
        "rds_superuser",
        "the parameter group (on Aurora, the cluster's)",
        "set rds.logical_replication to 1",
        "Multi-AZ",
        "GRANT rds_replication TO {role};",
    ),
    Service(
        "AlloyDB", "alloydbsuperuser", "the database flags", "set alloydb.logical_decoding to on", "high availability"
    ),
    Service(
        "Cloud SQL",
        "cloudsqlsuperuser",
        "the database flags",
        "set cloudsql.logical_decoding to on",
        "high availability",
    ),
    Service("Azure", "azure_pg_admin", "the server parameters", "set wal_level to logical", "high availability"),
    Service("Neon", "neon_superuser", "the project's settings", "enable logical replication", "own storage"),
)
ADMINS = "SELECT rolname FROM pg_roles WHERE rolname IN ({})".format(", ".join(f"'{s.admin}'" for s in _SERVICES))


def recognised(admins: list[tuple[str]]) -> Service | None:
    """Takes the rows of `ADMINS`."""
    return next((service for service in _SERVICES if (service.admin,) in admins), None)
