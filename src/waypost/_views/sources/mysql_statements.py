"""What the statements that reach the log as text do to the tables of a capture. In doubt, there is a gap."""

import re
from collections.abc import Collection

from waypost._views.sources.mysql_catalog import Name
from waypost._views.sources.mysql_connection import quoted
from waypost._views.sources.protocol import Gap

_FLAGS = re.IGNORECASE | re.DOTALL | re.VERBOSE
_SPACE = r"(?: \s | /\*M?!\d* | \*/ | /\*(?!M?!).*?\*/ | (?:--\s|\#)[^\n]* )"
"""A comment that starts with ! is run, so only its marks count as space."""
_WORD = re.compile(rf"{_SPACE}*+ ( `(?:[^`]|``)*+` | [\w$]+ | . )", _FLAGS)
_INERT = re.compile(rf"""{_SPACE} | '[^']*' | "[^"]*" | `[^`]*`""", _FLAGS)
_HARMLESS = re.compile(
    r"""(GRANT | REVOKE | FLUSH | OPTIMIZE | SET\ PASSWORD | SET\ DEFAULT\ ROLE
    | ANALYZE\ (NO_WRITE_TO_BINLOG\ |LOCAL\ )?TABLES?
    | ALTER\ (DATABASE|SCHEMA) | CREATE\ (DATABASE|SCHEMA|INDEX|UNIQUE\ INDEX)
    | (CREATE|CREATE\ OR\ REPLACE|ALTER|DROP|RENAME)
      \ (ALGORITHM|DEFINER|EVENT|FUNCTION|PROCEDURE|ROLE|TRIGGER|USER|VIEW))\ """,
    _FLAGS,
)
_DEFINITIONS = ("ALTER", "CREATE", "DROP", "RENAME", "REPAIR", "TRUNCATE")


def truncated_table(text: str, database: str, tables: Collection[Name], is_temporary: bool) -> Name | None:
    """Gives the one of `tables` that the statement empties, if any. It raises Gap if it may change them otherwise."""
    words = _first_words(text)
    head = " ".join(words).upper() + " "
    if _HARMLESS.match(head) or (head.startswith("DROP INDEX ") and "PRIMARY" not in head):
        return None
    verb = head.partition(" ")[0]
    is_query = re.match(r"CREATE (OR REPLACE )?(TEMPORARY )?TABLE ", head) and _has_query(text)
    if verb not in _DEFINITIONS or is_query:  # It can reach any table, through a trigger, a view or a function.
        raise Gap(f"A session logged its {verb:.20} as a statement, and not with binlog_format=ROW.")
    if head.startswith("CREATE TABLE "):
        return None
    if verb == "TRUNCATE" and not is_temporary:
        parts = [word.removeprefix("`").removesuffix("`").replace("``", "`") for word in words[1:] if word != ";"]
        parts = parts[1:] if head.startswith("TRUNCATE TABLE ") else parts
        named = (parts[0], parts[2]) if len(parts) == 3 and parts[1] == "." else (database, *parts)
        for name in tables:
            if name == named:
                return name
    is_of_database = re.match(r"(DROP|CREATE OR REPLACE) (DATABASE|SCHEMA) ", head)
    for name in tables:
        is_named = (name[0].lower() == database.lower() or _mentions(text, name[0])) and _mentions(text, name[1])
        if _mentions(text, name[0]) if is_of_database else is_named:
            raise Gap(f"The table {quoted(*name)} may have been changed by {verb}.")
    return None


def _first_words(text: str) -> list[str]:
    words: list[str] = []
    at = 0
    while len(words) < 8 and (found := _WORD.match(text, at)):
        words.append(found[1])
        at = found.end()
    return words


def _has_query(text: str) -> bool:
    if "\\" in text or "\ufffd" in text:  # Where a string ends then depends on the session's mode or character set.
        return bool(re.search(r"(?<![a-z_])(SELECT|VALUES)\b", text, re.IGNORECASE))
    return bool(re.search(r"(?<![a-z_])(SELECT\b|VALUES\s*(ROW\b|\())", _INERT.sub(" ", text), re.IGNORECASE))


def _mentions(text: str, name: str) -> bool:
    if not re.fullmatch(r"[^`\"]*", name) or not (name.isascii() or text.isascii()):
        return True  # Its spelling depends on the session's quotes or character set.
    return bool(re.search(rf"(?<![a-z_]){re.escape(name)}(?![a-z_0-9])", text, re.IGNORECASE))
