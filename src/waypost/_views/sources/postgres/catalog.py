"""Reads PostgreSQL's catalog to describe tables, and checks that the server and the tables can be captured safely."""

from collections.abc import Iterator
from dataclasses import dataclass

from waypost._errors import SourceError
from waypost._store.postgres import services
from waypost._store.postgres.pipeline import quoted
from waypost._views.encoding.collations import CITEXT
from waypost._views.sources.postgres.connection import Link, literal
from waypost._views.sources.postgres.values import BUILT_IN, Parse, array_of, copied
from waypost._views.sources.protocol import Kind, Row, Table

_FIRST_USER_OID = 16384

_SERVER = """
SELECT pg_is_in_recovery(), current_setting('wal_level'), quote_ident(current_user), quote_ident(current_database()),
    EXISTS (SELECT FROM pg_roles WHERE rolname = session_user AND (rolsuper OR rolreplication)
        OR rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')),
    has_database_privilege(current_database(), 'CREATE'),
    ARRAY(SELECT name FROM unnest('{max_wal_senders,max_replication_slots}'::text[]) AS name
        WHERE current_setting(name) = '0'),
    ARRAY(SELECT oid::regprocedure::text FROM pg_proc WHERE proname = 'pg_logical_emit_message'
        AND proargtypes[2] = 'text'::regtype AND NOT has_function_privilege(oid, 'EXECUTE'))
"""
_FIND = """
SELECT c.oid, format('%I.%I', nspname, relname), pg_table_is_visible(c.oid) AND relname::text = {name},
    nspname::text, relname::text, relkind::text, quote_ident(current_user), has_schema_privilege(n.oid, 'USAGE'),
    has_table_privilege(c.oid, 'SELECT'), row_security_active(c.oid), relkind = 'r' AND EXISTS (
        SELECT FROM pg_inherits WHERE inhparent = c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname::text = {name} AND pg_table_is_visible(c.oid) OR nspname || '.' || relname = {name}
ORDER BY 3 DESC, 1 LIMIT 1
"""
# This avoids pg_partition_tree, which would wait for the lock held by any ALTER TABLE.
_TREE = """
tree (oid, attached) AS (
    SELECT {oid}::oid, ''
    UNION ALL SELECT inhrelid, i.xmin::text FROM tree JOIN pg_inherits i ON inhparent = tree.oid
    WHERE NOT inhdetachpending)
"""
_LEAVES = """
WITH RECURSIVE {tree}
SELECT c.oid, format('%I.%I', nspname, relname), relpersistence = 'p', pg_has_role(relowner, 'USAGE'),
    relowner::regrole::text, relreplident = 'f', relreplident IN ('d', 'f') OR EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indisreplident)
FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind <> 'p' ORDER BY 1
"""
_COLUMNS = """
SELECT attname::text, atttypid, attgenerated <> '', array_position(conkey, attnum), condeferrable
FROM pg_attribute LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_COLLATED = """
WITH RECURSIVE typed (name, type, collated) AS (
    SELECT attname::text, atttypid, attcollation FROM pg_attribute
    WHERE attrelid = {oid} AND attnum > 0 AND attcollation <> 0
    UNION ALL SELECT name, typbasetype, collated FROM typed JOIN pg_type t ON t.oid = type WHERE typbasetype <> 0)
SELECT name, typname::text, collname::text, collisdeterministic
FROM typed JOIN pg_type t ON t.oid = type JOIN pg_collation c ON c.oid = collated
WHERE typbasetype = 0 AND (typname IN ('citext', 'bpchar', 'varchar') OR NOT collisdeterministic)
"""
_LOWERED = """
SELECT lower(convert_from(decode('{}', 'hex'), getdatabaseencoding()) COLLATE "default")
WHERE getdatabaseencoding() IN ('UTF8', 'SQL_ASCII')
"""
_PROBE = "IÉİ ΔΣ"
"""Text whose lower-case form differs between locales, which reveals how citext compares."""
_PUBLISHED = """
WITH RECURSIVE {tree}
SELECT pubname::text FROM tree JOIN pg_publication_rel ON prrelid = tree.oid JOIN pg_publication p ON p.oid = prpubid
WHERE starts_with(pubname::text, 'waypost_') LIMIT 1
"""
_TYPE = """
SELECT typname::text, typbasetype, CASE WHEN typoutput = 'array_out'::regproc THEN typelem END, typdelim::text,
    typcategory IN ('S', 'E')
FROM pg_type WHERE oid = {oid}
"""
# A column's xmin reveals ALTER TYPE ... USING, even to the same type. The table's file would reveal it too, but that
# also changes with TRUNCATE and VACUUM FULL. The labels of enums and the fields of composite types are included
# because changing them changes stored values without a log entry.
_SIGNATURE = """(
WITH RECURSIVE {tree}, types (oid) AS (
    SELECT atttypid FROM pg_attribute WHERE attrelid = {oid} AND atttypid >= {first}
    UNION SELECT part FROM types, LATERAL (
        SELECT unnest(ARRAY[typbasetype, typelem] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
            || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)))
        FROM pg_type t WHERE t.oid = types.oid) AS parts (part)
    WHERE part >= {first})
SELECT left(encode(sha256(convert_to(concat_ws('|',
    ARRAY(SELECT (oid, attached, (SELECT (relpersistence, relreplident) FROM pg_class WHERE oid = tree.oid),
        (SELECT indisreplident FROM pg_index WHERE indrelid = tree.oid AND indisprimary)
        )::text FROM tree ORDER BY oid),
    ARRAY(SELECT (attname, atttypid, xmin)::text FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0
        ORDER BY attnum),
    ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = {oid} AND contype = 'p'),
    ARRAY(SELECT (ARRAY(SELECT (oid, enumlabel)::text FROM pg_enum WHERE enumtypid = types.oid ORDER BY oid),
        ARRAY(SELECT attnum FROM pg_attribute WHERE NOT attisdropped
            AND attrelid = (SELECT typrelid FROM pg_type WHERE oid = types.oid) ORDER BY attnum)
        )::text FROM types ORDER BY oid)
), 'UTF8')), 'hex'), 24))"""


@dataclass(frozen=True)
class Shape:
    """A table as the catalog describes it. Generated columns are left out, because the log does not carry them."""

    table: Table
    types: dict[str, int]
    parsers: dict[str, Parse]
    relation: str
    """The table's quoted, schema-qualified name."""
    leaves: dict[int, str]
    """The tables that hold its rows, by oid: either the table itself or its partitions."""
    signature_sql: str
    """An SQL expression for the signature of whichever table has this name when the expression is evaluated."""

    def wanted(self, described: Table) -> dict[str, Parse]:
        columns = self.parsers if described.columns is None else described.columns
        return {name: parse for name, parse in self.parsers.items() if name in columns or name in described.key}

    def read(self, link: Link, described: Table) -> Iterator[Row | None]:
        """Yields every row, and None while it waits for the server."""
        wanted = self.wanted(described)
        columns = list(wanted.items())
        yield from link.await_rows(f"COPY (SELECT {', '.join(map(quoted, wanted))} FROM {self.relation}) TO STDOUT")
        for line in link.messages():
            if line is None:
                yield None
                continue
            yield {
                name: parse(field) if "\\" not in field else None if field == "\\N" else parse(copied(field))
                for (name, parse), field in zip(columns, line[:-1].decode().split("\t"), strict=True)
            }


class Unfit(SourceError):
    """A table cannot be captured as it is."""


def check_server(link: Link) -> None:
    if link.version < 140000:
        raise SourceError(f"A source needs PostgreSQL 14 or later, and this is {link.version // 10000}. Upgrade it.")
    [(is_standby, level, role, database, may_replicate, may_create, zeros, functions)] = link.rows(_SERVER)
    if is_standby:
        raise SourceError("The source is a standby, which cannot take a barrier. Give the URL of its primary.")
    service = services.recognised(link.rows(services.ADMINS))
    wanted = dict.fromkeys(zeros, "10") | ({} if level == "logical" else {"wal_level": "logical"})
    fixes = [_setting_fix(name, value, service) for name, value in wanted.items()]
    if not may_replicate:
        fixes.append(service.replication.format(role=role) if service else f"ALTER ROLE {role} REPLICATION;")
    if not may_create:
        fixes.append(f"GRANT CREATE ON DATABASE {database} TO {role};  -- for the publication")
    fixes += [f"GRANT EXECUTE ON FUNCTION {function} TO {role};" for function in functions]
    if fixes:
        who = f"a member of {service.admin}" if service else "a superuser"
        raise SourceError("\n  ".join([f"The database {database} cannot be captured yet. As {who}, run:", *fixes]))


def _setting_fix(name: str, value: str, service: services.Service | None) -> str:
    if not service:
        return f"ALTER SYSTEM SET {name} = {value};  -- then restart the server"
    change = service.logical if name == "wal_level" else f"set {name} to {value}"
    return f"-- On {service.name}, {change} in {service.settings}, and restart the server."


def shape_of(link: Link, name: str) -> Shape:
    def refuse(why: str) -> Unfit:
        return Unfit(f"The table {name} cannot be captured: {why}")

    is_possible = not any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in name)
    if not (found := is_possible and link.rows(_FIND.format(name=literal(name)))):
        raise Unfit(f"The source has no table {name!r}. Give its name or schema.name, in its own case and unquoted.")
    [(oid, full, is_bare, schema, bare, kind, role, may_use, may_read, is_filtered, has_heirs)] = found
    if kind not in "rp" or oid < _FIRST_USER_OID:
        raise refuse("it is a view, or something else whose changes are not logged. Name the tables behind it.")
    if has_heirs:
        raise refuse("other tables inherit from it, and its key does not cover their rows. Name those tables.")
    if not may_use:
        raise refuse(f"its schema is closed to this role. Run: GRANT USAGE ON SCHEMA {quoted(schema)} TO {role};")
    if not may_read:
        raise refuse(f"this role may not read it. Run: GRANT SELECT ON {full} TO {role};")
    if is_filtered:
        raise refuse(f"row-level security would hide rows from the snapshot. Run: ALTER ROLE {role} BYPASSRLS;")

    named = f"to_regclass({literal(quoted(bare) if is_bare else full)})"
    # Read the signature first, so that a concurrent ALTER leaves it stale and is detected later.
    [(signature,)] = link.rows(f"SELECT {_signature_sql(str(oid))}")
    columns = link.rows(_COLUMNS.format(oid=oid))
    key = tuple(column for _, column in sorted((place, column) for column, _, _, place, _ in columns if place))
    types = {column: type_oid for column, type_oid, is_generated, _, _ in columns if not is_generated}
    if not key:
        why = "it has no primary key."
        if held := link.rows(_PUBLISHED.format(tree=_TREE.format(oid=oid))):
            why += f" The publication {held[0][0]} can fail its updates; to end that, use `waypost views drop`."
        raise refuse(f"{why} Run: ALTER TABLE {full} ADD PRIMARY KEY (...);")
    if columns[0][4]:
        raise refuse("its primary key is DEFERRABLE, so two rows can share it. Make the key again as NOT DEFERRABLE.")
    if not types.keys() >= set(key):
        raise refuse("its primary key has a generated column, which the log lacks. Give it a key of plain columns.")

    leaves = {}
    for leaf, place, is_logged, is_ours, owner, is_full, has_identity in link.rows(
        _LEAVES.format(tree=_TREE.format(oid=oid))
    ):
        if not is_logged:
            raise refuse(f"{place} is unlogged. Run: ALTER TABLE {place} SET LOGGED;")
        if not has_identity or (is_full and len(types) < len(columns) and link.version >= 180000):
            raise refuse(
                "publishing it with this replica identity would break its updates or lose their keys. "
                f"Run: ALTER TABLE {place} REPLICA IDENTITY DEFAULT;"
            )
        if not is_ours:
            raise refuse(
                f"only its owner may publish {place}. Run: GRANT {owner} TO {role}; "
                f"or: ALTER TABLE {place} OWNER TO {role};"
            )
        leaves[leaf] = place

    known = {type_oid: _type(link, type_oid) for type_oid in set(types.values())}
    kinds = {column: known[type_oid][0] for column, type_oid in types.items()}
    table = Table(key, kinds, signature, _collations(link, oid))
    parsers = {column: known[type_oid][1] for column, type_oid in types.items()}
    return Shape(table, types, parsers, full, leaves, _signature_sql(named))


def _collations(link: Link, oid: int) -> dict[str, str]:
    found = {}
    for column, type_name, collation, is_deterministic in link.rows(_COLLATED.format(oid=oid)):
        if not is_deterministic:
            found[column] = f"postgresql:{collation}"
        else:
            found[column] = _citext(link) if type_name == "citext" else type_name
    return found


def _citext(link: Link) -> str:
    lowered = link.rows(_LOWERED.format(_PROBE.encode().hex()))
    return next((name for name, fold in CITEXT.items() if [(fold(_PROBE),)] == lowered), "citext:in this locale")


def _signature_sql(oid: str) -> str:
    return _SIGNATURE.format(tree=_TREE.format(oid=oid), oid=oid, first=_FIRST_USER_OID)


def _type(link: Link, oid: int) -> tuple[Kind, Parse]:
    if not (found := link.rows(_TYPE.format(oid=oid))):  # the type was just dropped, which the signature will reveal
        return "other", str
    [(name, base, element, delimiter, is_text)] = found
    if base:
        return _type(link, base)
    if element:
        return "other", array_of(_type(link, element)[1], delimiter)
    if oid < _FIRST_USER_OID and name in BUILT_IN:
        return BUILT_IN[name]
    return "text" if is_text else "other", str
