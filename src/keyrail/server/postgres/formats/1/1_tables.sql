-- Times are milliseconds since 1970, as Redis keeps them: its range is wider than timestamptz's.

create table {schema}.format (version integer primary key);
insert into {schema}.format values (0);

-- Who owns the schema: an epoch, or null for nobody.
create table {schema}.lease (
    single boolean primary key default true check (single),
    epoch bigint,
    renewed_at timestamptz not null
);
insert into {schema}.lease (renewed_at) values (now());

-- The last commit of each recent epoch. With the sequence in the key, a commit finds the row's
-- newest version at once, however many old ones a long pg_dump is keeping alive.
create table {schema}.epochs (
    epoch bigint,
    sequence bigint,
    open boolean not null,
    primary key (epoch, sequence)
) with (vacuum_truncate = false);

-- Keys belong to a space, so that SWAPDB only renumbers.
create table {schema}.databases (db smallint primary key, space smallint not null);
insert into {schema}.databases select n, n from generate_series(0, 15) n;

-- A name that fits in a B-tree. The two cases differ in length, so they cannot collide.
create function {schema}.handle(name bytea) returns bytea
language sql immutable parallel safe as $$
    select case when length(name) < 512 then name else substr(name, 1, 480) || sha256(name) end
$$;

create function {schema}.if_long(name bytea) returns bytea
language sql immutable parallel safe as $$
    select case when length(name) >= 512 then name end
$$;

-- A plain string has no kind, and `value` is the string. For any other kind, `value` is its header
-- and `value_id` leads to its elements.
create table {schema}.stored_keys (
    expires_ms bigint,
    element_expires_ms bigint,
    value_id bigint,
    size bigint,
    space smallint,
    handle bytea,
    long_key bytea,
    type text not null,
    kind text,
    value bytea not null,
    primary key (space, handle)
) with (fillfactor = 85, vacuum_truncate = false);
create index on {schema}.stored_keys (expires_ms) where expires_ms is not null;

create table {schema}.stored_elements (
    value_id bigint,
    number double precision,
    handle bytea,
    long_id bytea,
    data bytea not null,
    primary key (value_id, handle)
) with (fillfactor = 85, vacuum_truncate = false);

create table {schema}.stored_libraries (
    handle bytea primary key,
    name bytea not null,
    source bytea not null
);
