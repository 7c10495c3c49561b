"""What managed MySQL and MariaDB services do differently: their own writes to the log, and how they are set up."""

import re
from typing import NamedTuple


class Service(NamedTuple):
    """A service whose users lack SUPER and cannot edit the server's options. It affects only the wording of advice."""

    name: str
    settings: str
    """Where its settings are changed."""
    logging: str
    """How to turn the binary log on."""
    retention: str
    """How to keep the binary log for longer."""


RDS = Service(
    "Amazon RDS",
    "the parameter group",
    "Turn on automated backups.",
    "Run: CALL mysql.rds_set_configuration('binlog retention hours', 72);",
)
AURORA = Service(
    "Amazon Aurora",
    "the cluster's parameter group",
    "Set binlog_format to ROW in the cluster's parameter group, reboot the writer, and give the writer's address.",
    RDS.retention,
)
_CLOUD_SQL = Service(
    "Cloud SQL", "the database flags", "Turn on point-in-time recovery.", "Raise the days of logs that it retains."
)
_AZURE = Service(
    "Azure",
    "the server parameters",
    "Give the primary's address.",
    "Raise binlog_expire_logs_seconds in the server parameters.",
)


def recognised(basedir: str, version: str) -> Service | None:
    if basedir.startswith("/rdsdbbin/"):
        return AURORA if re.search("aurora|oscar", basedir) else RDS
    return _CLOUD_SQL if "-google" in version else _AZURE if "-azure" in version else None


_HOUSEKEEPING_TABLES = (
    *("rds_heartbeat2", "rds_sysinfo", "rds_monitor"),
    *("rds_configuration", "rds_history", "rds_replication_status"),
    "heartbeat",  # Cloud SQL
    "ha_health_check",  # Alibaba Cloud
)
_NAME = r"(?: \w++ | `\w++` )"
_TERM = rf"""(?: (?:NOW|CURRENT_TIMESTAMP|UTC_TIMESTAMP|UNIX_TIMESTAMP)\(\d?\) | VALUES\s*+\({_NAME}\)
    | \d++\.\d++ | (?:@@)?{_NAME} | (?:'[^'\\]*+')++ )"""
_VALUE = rf"\s*+ {_TERM} (?: \s*+ [-+*] \s*+ {_TERM} )*+ \s*+"
_ROW = rf"\s*+ \( {_VALUE} (?: , {_VALUE} )*+ \) \s*+"
_COLUMNS = rf"\( \s*+ {_NAME} (?: \s*+ , \s*+ {_NAME} )*+ \s*+ \)"
_ASSIGNMENTS = rf"\s*+ {_NAME} \s*+ = {_VALUE} (?: , \s*+ {_NAME} \s*+ = {_VALUE} )*+"
_WHERE = rf"(?: WHERE\b {_VALUE} [<=>!]++ {_VALUE} (?: (?:AND|OR)\b {_VALUE} [<=>!]++ {_VALUE} )*+ )?"
_PLAIN_WRITE = re.compile(
    rf"""(?: \s | /\*(?!M?!).*?\*/ )*+
    (?: (?P<insert> (?:INSERT(?:\s++IGNORE)?|REPLACE) \s++ INTO ) | (?P<update> UPDATE ) | DELETE \s++ FROM ) \s++
    (?: (?P<database>{_NAME}) \. )? (?P<table>{_NAME}) \s*+
    (?(insert)
        (?: (?:{_COLUMNS})? \s*+ VALUES? {_ROW} (?: , {_ROW} )*+ | SET\b {_ASSIGNMENTS} )
        (?: ON \s++ DUPLICATE \s++ KEY \s++ UPDATE\b {_ASSIGNMENTS} )?
    |   (?(update) SET\b {_ASSIGNMENTS} ) {_WHERE} )""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE | re.ASCII,
)
"""A write to one table that has no query, join or stored function in it."""


def housekeeping_table(text: str, database: str) -> tuple[str, str] | None:
    """Returns the service's own table that the statement writes, if it can write no other.

    The server allows no trigger in the database `mysql`, so only the statement itself could reach another table.
    """
    if not text.isascii() or not (found := _PLAIN_WRITE.fullmatch(text)):
        return None
    database, table = (found["database"] or "").strip("`") or database, found["table"].strip("`")
    return (database, table) if database == "mysql" and table in _HOUSEKEEPING_TABLES else None
