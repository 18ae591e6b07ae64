SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA sample;
CREATE FUNCTION sample.advance(mine bigint, number bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    perform "sample".begin_writing(),
        set_config('plan_cache_mode', 'force_generic_plan', true),
        set_config('enable_seqscan', 'off', true),
        set_config('jit', 'off', true);
    update "sample".epochs set sequence = number
    where epoch = mine and sequence = number - 1 and open;
    if not found then
        raise 'this gateway''s epoch is over';
    end if;
end $$;
CREATE FUNCTION sample.as_number(bytes bytea, start integer, size integer) RETURNS numeric
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    select trunc(sum(get_byte(bytes, start + n - 1) * 256::numeric ^ (size - n - 1)))
    from generate_series(0, size - 1) n
$$;
CREATE FUNCTION sample.as_stream_id(bytes bytea, start integer) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    select "sample".as_number(bytes, start, 8)::text || '-'
        || "sample".as_number(bytes, start + 8, 8)::text
$$;
CREATE FUNCTION sample.as_text(bytes bytea) RETURNS text
    LANGUAGE plpgsql STABLE STRICT
    AS $$
begin
    return convert_from(bytes, 'UTF8');
exception when character_not_in_repertoire or untranslatable_character then
    return null;
end $$;
CREATE FUNCTION sample.as_time(ms double precision) RETURNS timestamp with time zone
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    select case when ms >= 9e15 then 'infinity' else to_timestamp(ms / 1000) end
$$;
CREATE FUNCTION sample.begin_writing() RETURNS void
    LANGUAGE plpgsql
    AS $$
declare
    ignored text := set_config('keyrail.writing', 'on', true);
begin
    if current_setting('synchronous_commit') = 'off' then
        ignored := set_config('synchronous_commit', 'on', true);
    end if;
end $$;
CREATE FUNCTION sample.close_epochs(up_to bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    begin
        perform pg_terminate_backend(a.pid)
        from "sample".epochs e join pg_stat_activity a on a.backend_xid = e.xmax
        where e.open and e.epoch <= up_to and starts_with(a.application_name, 'keyrail ');
    exception when insufficient_privilege then
        null;
    end;
    update "sample".epochs set open = false where open and epoch <= up_to;
end $$;
CREATE FUNCTION sample.counted(bytes bytea, start integer) RETURNS bytea
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    select substr(bytes, start + 4, "sample".as_number(bytes, start, 4)::integer)
$$;
CREATE FUNCTION sample.delete_elements(value_ids bigint[], ids bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    delete from "sample".stored_elements where ctid = any (array(
        select (
            select ctid from "sample".stored_elements
            where value_id = n.value_id and handle = "sample".handle(n.id)
        ) from unnest(value_ids, ids) n (value_id, id)
    ));
end $$;
CREATE PROCEDURE sample.delete_expired_keys()
    LANGUAGE plpgsql
    AS $$
declare
    batch integer := "sample".positive_setting('keyrail.ttl_delete_batch_size', 1000);
begin
    for round in 1.."sample".positive_setting('keyrail.ttl_delete_max_rounds', 10) loop
        exit when "sample".reap(batch) < batch;
    end loop;
end $$;
CREATE FUNCTION sample.delete_keys(within bigint, keys bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    delete from "sample".stored_keys where ctid = any (array(
        select (
            select ctid from "sample".stored_keys
            where space = within and handle = "sample".handle(n.key)
        ) from unnest(keys) n (key)
    ));
end $$;
CREATE FUNCTION sample.delete_values(value_ids bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    delete from "sample".stored_elements where value_id = any (value_ids);
end $$;
CREATE FUNCTION sample.each_counted(bytes bytea) RETURNS bytea[]
    LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE
    AS $$
declare
    parts bytea[] := '{}';
    start integer := 1;
begin
    while start <= length(bytes) loop
        parts := array_append(parts, "sample".counted(bytes, start));
        start := start + 4 + length(parts[cardinality(parts)]);
    end loop;
    return parts;
end $$;
CREATE FUNCTION sample.empty_spaces(spaces bigint[]) RETURNS void
    LANGUAGE sql
    AS $$
    delete from "sample".stored_keys where space = any (spaces)
$$;
CREATE FUNCTION sample.ensure_alive(key bytea, db integer DEFAULT 0) RETURNS boolean
    LANGUAGE plpgsql STRICT
    AS $$
declare
    wanted bytea := "sample".handle(key);
begin
    perform "sample".reap(1, k.space, wanted)
    from "sample".stored_keys k join "sample".databases d using (space)
    where d.db = ensure_alive.db and k.handle = wanted and k.expires_ms < "sample".now_ms();
    return exists (select from "sample".keys k where k.db = ensure_alive.db and k.handle = wanted);
end $$;
CREATE FUNCTION sample.ensure_alive(key text, db integer DEFAULT 0) RETURNS boolean
    LANGUAGE sql STRICT
    AS $$
    select "sample".ensure_alive(convert_to(key, 'UTF8'), db)
$$;
CREATE FUNCTION sample.handle(name bytea) RETURNS bytea
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    select case when length(name) < 512 then name else substr(name, 1, 480) || sha256(name) end
$$;
CREATE FUNCTION sample.if_long(name bytea) RETURNS bytea
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    AS $$
    select case when length(name) >= 512 then name end
$$;
CREATE FUNCTION sample.lease_mark() RETURNS bigint
    LANGUAGE sql STABLE
    AS $$
    select case when epoch is null then 0 else extract(epoch from renewed_at) * 1000000 end::bigint
    from "sample".lease
$$;
CREATE FUNCTION sample.load(within bigint, budget bigint, keys bytea[]) RETURNS TABLE(place bigint, data bytea, kind text, id bytea, number double precision)
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
begin
    return query
    with wanted as (
        select n.place, k.value, k.kind, k.value_id,
            sum(coalesce(k.size, length(k.value))) over (order by n.place) as total
        from unnest(keys) with ordinality n (key, place), lateral (
            select * from "sample".stored_keys
            where space = within and handle = "sample".handle(n.key) offset 0
        ) k
    )
    select w.place, w.value, w.kind, null, null from wanted w
    where w.place = 1 or w.total <= budget
    union all
    select w.place, e.data, null, coalesce(e.long_id, e.handle), e.number
    from wanted w, lateral (
        select * from "sample".stored_elements where value_id = w.value_id offset 0
    ) e
    where (w.place = 1 or w.total <= budget) and w.value_id is not null;
end $$;
CREATE FUNCTION sample.now_ms() RETURNS bigint
    LANGUAGE sql STABLE PARALLEL SAFE
    AS $$
    select floor(extract(epoch from statement_timestamp()) * 1000)::bigint
$$;
CREATE FUNCTION sample.number_databases(dbs bigint[], spaces bigint[]) RETURNS void
    LANGUAGE sql
    AS $$
    update "sample".databases d set space = n.space
    from unnest(dbs, spaces) n (db, space) where d.db = n.db
$$;
CREATE FUNCTION sample.positive_setting(name text, otherwise integer) RETURNS integer
    LANGUAGE plpgsql STABLE
    AS $_$
declare
    given text := coalesce(nullif(trim(current_setting(name, true)), ''), otherwise::text);
begin
    if given !~ '^[1-9][0-9]{0,8}$' then
        raise '% must be a whole number from 1 to 999999999', name
            using errcode = 'invalid_parameter_value';
    end if;
    return given::integer;
end $_$;
CREATE FUNCTION sample.put_elements(value_ids bigint[], ids bytea[], contents bytea[], numbers double precision[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    insert into "sample".stored_elements (value_id, handle, long_id, data, number)
    select n.value_id, "sample".handle(n.id), "sample".if_long(n.id), n.data, n.number
    from unnest(value_ids, ids, contents, numbers) n (value_id, id, data, number)
    on conflict (value_id, handle) do update set data = excluded.data, number = excluded.number;
end $$;
CREATE FUNCTION sample.put_expiries(within bigint, keys bytea[], ends bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    for n in 1..cardinality(keys) loop
        update "sample".stored_keys set expires_ms = ends[n]
        where space = within and handle = "sample".handle(keys[n]);
    end loop;
end $$;
CREATE FUNCTION sample.put_headers(within bigint, keys bytea[], headers bytea[], ends bigint[], types bytea[], kinds bytea[], value_ids bigint[], sizes bigint[], element_ends bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    insert into "sample".stored_keys (
        space, handle, long_key, value, expires_ms, type, kind, value_id, size, element_expires_ms
    )
    select within, "sample".handle(n.key), "sample".if_long(n.key), n.header, n.ends,
        convert_from(n.type, 'UTF8'), convert_from(n.kind, 'UTF8'), n.id, n.size, n.element_ends
    from unnest(keys, headers, ends, types, kinds, value_ids, sizes, element_ends)
        n (key, header, ends, type, kind, id, size, element_ends)
    on conflict (space, handle) do update set
        value = excluded.value, expires_ms = excluded.expires_ms, type = excluded.type,
        kind = excluded.kind, value_id = excluded.value_id, size = excluded.size,
        element_expires_ms = excluded.element_expires_ms;
end $$;
CREATE FUNCTION sample.put_libraries(names bytea[], sources bytea[]) RETURNS void
    LANGUAGE sql
    AS $$
    delete from "sample".stored_libraries where name = any (names);
    insert into "sample".stored_libraries
    select "sample".handle(n.name), n.name, n.source
    from unnest(names, sources) n (name, source) where n.source <> '';
$$;
CREATE FUNCTION sample.put_strings(within bigint, keys bytea[], strings bytea[], ends bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    insert into "sample".stored_keys (space, handle, long_key, type, value, expires_ms)
    select within, "sample".handle(n.key), "sample".if_long(n.key), 'string', n.string, n.ends
    from unnest(keys, strings, ends) n (key, string, ends)
    on conflict (space, handle) do update set
        value = excluded.value, expires_ms = excluded.expires_ms, type = excluded.type,
        kind = null, value_id = null, size = null, element_expires_ms = null;
end $$;
CREATE FUNCTION sample.reap(most integer, within integer DEFAULT NULL::integer, only_handle bytea DEFAULT NULL::bytea) RETURNS integer
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_custom_plan'
    AS $$
declare
    reaped integer;
begin
    perform from "sample".lease
    where epoch is null or renewed_at < clock_timestamp() - interval '3 seconds'
    for update skip locked;
    if not found then
        return 0;
    end if;
    perform "sample".begin_writing();
    -- An owner that was only paused must find, when it wakes, that its memory is out of date.
    update "sample".epochs set open = false where open;
    with gone as (
        delete from "sample".stored_keys where ctid = any (array(
            select ctid from "sample".stored_keys
            where expires_ms < "sample".now_ms()
                and (only_handle is null or (space = within and handle = only_handle))
            order by expires_ms limit most
        )) returning value_id
    ), elements as (
        delete from "sample".stored_elements where value_id = any (array(select value_id from gone))
    )
    select count(*) into reaped from gone;
    perform set_config('keyrail.writing', '', true);
    return reaped;
end $$;
CREATE FUNCTION sample.refuse_write() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
begin
    raise '%.% is written only by keyrail', tg_table_schema, tg_table_name using
        errcode = 'object_not_in_prerequisite_state',
        detail = 'The gateway holds this data in memory. It would not see a change made here, '
            'and would go on serving and storing its own version.',
        hint = 'Send the change to the gateway as a Redis command.';
end $$;
CREATE FUNCTION sample.renew_lease(mine bigint, worker text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
begin
    perform "sample".begin_writing();
    update "sample".lease set renewed_at = clock_timestamp()
    where epoch = mine
        and (select open from "sample".epochs where epoch = mine order by sequence desc limit 1);
    if not found then
        return null;
    end if;
    return exists (
        select from pg_stat_activity
        where application_name = worker and state = 'active'
            and coalesce(wait_event_type, '') not in ('Client', 'Lock')
    );
end $$;
CREATE FUNCTION sample.resign(mine bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET lock_timeout TO '1s'
    AS $$
begin
    perform "sample".begin_writing();
    update "sample".lease set epoch = nullif(epoch, mine);
    perform "sample".close_epochs(mine);
    return (select sequence from "sample".epochs where epoch = mine);
end $$;
CREATE FUNCTION sample.take_lease(mark bigint) RETURNS bigint
    LANGUAGE plpgsql
    SET lock_timeout TO '1s'
    AS $$
declare
    opened bigint;
begin
    perform "sample".begin_writing();
    perform from "sample".lease for update;
    if "sample".lease_mark() <> mark then
        return null;
    end if;
    select greatest(max(epoch) + 1, extract(epoch from clock_timestamp()) * 1000)
    into opened from "sample".epochs;
    perform "sample".close_epochs(opened);
    delete from "sample".epochs
    where epoch in (select epoch from "sample".epochs order by epoch desc offset 100);
    insert into "sample".epochs values (opened, 0, true);
    update "sample".lease set epoch = opened, renewed_at = clock_timestamp();
    return opened;
end $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE sample.databases (
    db smallint NOT NULL,
    space smallint NOT NULL
);
CREATE TABLE sample.epochs (
    epoch bigint NOT NULL,
    sequence bigint NOT NULL,
    open boolean NOT NULL
)
WITH (vacuum_truncate='false');
CREATE TABLE sample.format (
    version integer NOT NULL
);
CREATE TABLE sample.stored_libraries (
    handle bytea NOT NULL,
    name bytea NOT NULL,
    source bytea NOT NULL
);
CREATE VIEW sample.functions AS
 SELECT sample.as_text(stored_libraries.name) AS library,
    sample.as_text(stored_libraries.source) AS source,
    stored_libraries.source AS source_bytes
   FROM sample.stored_libraries;
CREATE TABLE sample.stored_elements (
    value_id bigint NOT NULL,
    number double precision,
    handle bytea NOT NULL,
    long_id bytea,
    data bytea NOT NULL
)
WITH (fillfactor='85', vacuum_truncate='false');
CREATE TABLE sample.stored_keys (
    expires_ms bigint,
    element_expires_ms bigint,
    value_id bigint,
    size bigint,
    space smallint NOT NULL,
    handle bytea NOT NULL,
    long_key bytea,
    type text NOT NULL,
    kind text,
    value bytea NOT NULL
)
WITH (fillfactor='85', vacuum_truncate='false');
CREATE VIEW sample.live_keys AS
 SELECT d.db,
    sample.as_text(COALESCE(k.long_key, k.handle)) AS key,
    COALESCE(k.long_key, k.handle) AS key_bytes,
    sample.as_time((k.expires_ms)::double precision) AS expires_at,
    k.handle,
    k.type,
    k.kind,
    k.value,
    k.value_id
   FROM (sample.stored_keys k
     JOIN sample.databases d USING (space))
  WHERE (((k.expires_ms IS NULL) OR (k.expires_ms >= sample.now_ms())) AND ((k.element_expires_ms IS NULL) OR (EXISTS ( SELECT
           FROM sample.stored_elements e
          WHERE ((e.value_id = k.value_id) AND ((e.number IS NULL) OR (e.number >= (sample.now_ms())::double precision)))))));
CREATE VIEW sample.live_elements AS
 SELECT k.db,
    k.key,
    k.key_bytes,
    k.expires_at,
    k.handle,
    k.kind,
    COALESCE(e.long_id, e.handle) AS id,
    e.data,
    e.number
   FROM (sample.live_keys k
     JOIN sample.stored_elements e USING (value_id));
CREATE VIEW sample.hashes AS
 SELECT live_elements.db,
    live_elements.key,
    sample.as_text(live_elements.id) AS field,
    sample.as_text(live_elements.data) AS value,
    live_elements.expires_at,
    sample.as_time(live_elements.number) AS field_expires_at,
    live_elements.key_bytes,
    live_elements.id AS field_bytes,
    live_elements.data AS value_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE ((live_elements.kind = 'hash'::text) AND ((live_elements.number IS NULL) OR (live_elements.number >= (sample.now_ms())::double precision)));
CREATE VIEW sample.json_documents AS
 SELECT k.db,
    k.key,
    (sample.as_text(pieces.whole))::json AS value,
    k.expires_at,
    k.key_bytes,
    pieces.whole AS value_bytes,
    k.handle
   FROM sample.live_keys k,
    LATERAL ( SELECT COALESCE(string_agg(e.data, '\x'::bytea ORDER BY start.start), k.value) AS "coalesce"
           FROM (generate_series(1, length(k.value), 4) start(start)
             JOIN sample.stored_elements e ON (((e.value_id = k.value_id) AND (e.handle = substr(k.value, start.start, 4)))))) pieces(whole)
  WHERE (k.kind = 'json'::text);
CREATE VIEW sample.keys AS
 SELECT live_keys.db,
    live_keys.key,
    live_keys.type,
    live_keys.expires_at,
    live_keys.key_bytes,
    live_keys.handle
   FROM sample.live_keys;
CREATE TABLE sample.lease (
    single boolean DEFAULT true NOT NULL,
    epoch bigint,
    renewed_at timestamp with time zone NOT NULL,
    CONSTRAINT lease_single_check CHECK (single)
);
CREATE VIEW sample.lists AS
 SELECT live_elements.db,
    live_elements.key,
    (row_number() OVER (PARTITION BY live_elements.db, live_elements.handle, live_elements.key ORDER BY live_elements.id) - 1) AS index,
    sample.as_text(live_elements.data) AS value,
    live_elements.expires_at,
    live_elements.key_bytes,
    live_elements.data AS value_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE (live_elements.kind = 'list'::text);
CREATE VIEW sample.sets AS
 SELECT live_elements.db,
    live_elements.key,
    sample.as_text(live_elements.id) AS member,
    live_elements.expires_at,
    live_elements.key_bytes,
    live_elements.id AS member_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE (live_elements.kind = 'set'::text);
CREATE VIEW sample.sorted_sets AS
 SELECT live_elements.db,
    live_elements.key,
    sample.as_text(live_elements.id) AS member,
    live_elements.number AS score,
    live_elements.expires_at,
    live_elements.key_bytes,
    live_elements.id AS member_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE (live_elements.kind = 'zset'::text);
CREATE VIEW sample.stream_groups AS
 SELECT live_elements.db,
    live_elements.key,
    sample.as_text(substr(live_elements.id, 2)) AS group_name,
    sample.as_stream_id(live_elements.data, 1) AS last_delivered_id,
    live_elements.expires_at,
    live_elements.key_bytes,
    substr(live_elements.id, 2) AS group_name_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE ((live_elements.kind = 'stream'::text) AND (substr(live_elements.id, 1, 1) = decode('02'::text, 'hex'::text)));
CREATE VIEW sample.stream_pending AS
 SELECT live_elements.db,
    live_elements.key,
    sample.as_text(sample.counted(live_elements.id, 2)) AS group_name,
    sample.as_stream_id(live_elements.id, (length(live_elements.id) - 15)) AS id,
    sample.as_text(substr(live_elements.data, 9)) AS consumer,
    (sample.as_number(live_elements.data, 1, 8))::bigint AS deliveries,
    sample.as_time(live_elements.number) AS delivered_at,
    live_elements.expires_at,
    live_elements.key_bytes,
    sample.counted(live_elements.id, 2) AS group_name_bytes,
    substr(live_elements.data, 9) AS consumer_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE ((live_elements.kind = 'stream'::text) AND (substr(live_elements.id, 1, 1) = decode('04'::text, 'hex'::text)));
CREATE VIEW sample.streams AS
 SELECT live_elements.db,
    live_elements.key,
    sample.as_stream_id(live_elements.id, 2) AS id,
    ARRAY( SELECT sample.as_text(part.part) AS as_text
           FROM unnest(sample.each_counted(live_elements.data)) part(part)) AS fields,
    live_elements.expires_at,
    live_elements.key_bytes,
    substr(live_elements.id, 2) AS id_bytes,
    sample.each_counted(live_elements.data) AS fields_bytes,
    live_elements.handle
   FROM sample.live_elements
  WHERE ((live_elements.kind = 'stream'::text) AND (substr(live_elements.id, 1, 1) = decode('01'::text, 'hex'::text)));
CREATE VIEW sample.strings AS
 SELECT k.db,
    k.key,
    sample.as_text(chunks.whole) AS value,
    k.expires_at,
    k.key_bytes,
    chunks.whole AS value_bytes,
    k.handle
   FROM sample.live_keys k,
    LATERAL ( SELECT
                CASE
                    WHEN (k.kind IS NULL) THEN k.value
                    ELSE ( SELECT COALESCE(string_agg(e.data, '\x'::bytea ORDER BY e.handle), '\x'::bytea) AS "coalesce"
                       FROM sample.stored_elements e
                      WHERE (e.value_id = k.value_id))
                END AS "coalesce") chunks(whole)
  WHERE (k.type = 'string'::text);
INSERT INTO sample.databases VALUES (0, 2);
INSERT INTO sample.databases VALUES (1, 1);
INSERT INTO sample.databases VALUES (2, 0);
INSERT INTO sample.databases VALUES (3, 3);
INSERT INTO sample.databases VALUES (4, 4);
INSERT INTO sample.databases VALUES (5, 5);
INSERT INTO sample.databases VALUES (6, 6);
INSERT INTO sample.databases VALUES (7, 7);
INSERT INTO sample.databases VALUES (8, 8);
INSERT INTO sample.databases VALUES (9, 9);
INSERT INTO sample.databases VALUES (10, 10);
INSERT INTO sample.databases VALUES (11, 11);
INSERT INTO sample.databases VALUES (12, 12);
INSERT INTO sample.databases VALUES (13, 13);
INSERT INTO sample.databases VALUES (14, 14);
INSERT INTO sample.databases VALUES (15, 15);
INSERT INTO sample.epochs VALUES (1798890609033, 18, false);
INSERT INTO sample.format VALUES (1);
INSERT INTO sample.lease VALUES (true, NULL, '2027-01-02 11:50:09.045601+00');
INSERT INTO sample.stored_elements VALUES (2, NULL, '\x00000000', NULL, '\x000000000000000000000000000000000000000000100000000000000000000002000000000000000000000000000000000000000000000000400000000000000000000800000000000000000000000000000000000000000000000000000100000000000000002000000000000000000000000000000000000000000000000000040000000000000000008000000000');
INSERT INTO sample.stored_elements VALUES (3, NULL, '\x00000000', NULL, '\x00000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000');
INSERT INTO sample.stored_elements VALUES (3, NULL, '\x00000400', NULL, '\x000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000080');
INSERT INTO sample.stored_elements VALUES (4, NULL, '\x800000000000000000000000', NULL, '\x61');
INSERT INTO sample.stored_elements VALUES (4, NULL, '\x800000000000000100000000', NULL, '\x63');
INSERT INTO sample.stored_elements VALUES (4, NULL, '\x800000000000000080000000', NULL, '\x62');
INSERT INTO sample.stored_elements VALUES (5, NULL, '\x6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b2d330bc98435ecd7cb32a036c14399b2ca5136f8e6f0bd5ccd2062cd04f2f944', '\x6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b', '\x32');
INSERT INTO sample.stored_elements VALUES (5, NULL, '\x61', NULL, '\x33');
INSERT INTO sample.stored_elements VALUES (5, 9000000000000, '\x7a', NULL, '\x31');
INSERT INTO sample.stored_elements VALUES (6, NULL, '\x7a', NULL, '\x');
INSERT INTO sample.stored_elements VALUES (6, NULL, '\x61', NULL, '\x');
INSERT INTO sample.stored_elements VALUES (7, '-Infinity', '\x61', NULL, '\x');
INSERT INTO sample.stored_elements VALUES (7, 0.1, '\x62', NULL, '\x');
INSERT INTO sample.stored_elements VALUES (8, NULL, '\x0100000000000000010000000000000001', NULL, '\x00000001660000000176');
INSERT INTO sample.stored_elements VALUES (8, NULL, '\x0100000000000000020000000000000001', NULL, '\x00000001660000000177');
INSERT INTO sample.stored_elements VALUES (8, NULL, '\x0267726f7570', NULL, '\x000000000000000100000000000000010000000000000001');
INSERT INTO sample.stored_elements VALUES (8, 1798890609274, '\x030000000567726f7570616e6e', NULL, '\x000001a2d63c5a7a');
INSERT INTO sample.stored_elements VALUES (8, 1798890609274, '\x040000000567726f757000000000000000010000000000000001', NULL, '\x0000000000000001616e6e');
INSERT INTO sample.stored_keys VALUES (9000000000000, NULL, NULL, NULL, 0, '\x74657874', NULL, 'string', NULL, '\xc3a9');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, NULL, NULL, 0, '\x6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b2d330bc98435ecd7cb32a036c14399b2ca5136f8e6f0bd5ccd2062cd04f2f944', '\x6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b', 'string', NULL, '\x6c6f6e67');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 1, 440, 0, '\x646f63756d656e74', NULL, 'ReJSON-RL', 'json', '\x5b312c6e756c6c5d');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 2, 584, 0, '\x66696c746572', NULL, 'MBbloom--', 'bloom', '\x01000000000000000100000005000000020000009000000000000000800400000000000001000000000000007b14ae47e17a743fe9862fb2350e264008000000640000000000000000');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 3, 1238, 0, '\x62697473', NULL, 'string', 'buffer', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, NULL, NULL, 0, '\x736b65746368', NULL, 'string', NULL, '\x48594c4c01000000000000000000008060f38050b1844bfb80425a');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 4, 451, 0, '\x6c697374', NULL, 'list', 'list', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, 9000000000000, 5, 1273, 0, '\x68617368', NULL, 'hash', 'hash', '\x020100');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 6, 434, 0, '\x736574', NULL, 'set', 'set', '\x0100');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 7, 1142, 0, '\x7a736574', NULL, 'zset', 'zset', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 8, 2744, 0, '\x73747265616d', NULL, 'stream', 'stream', '\x00000000000000020000000000000001000000000000000000000000000000000000000000000002');
INSERT INTO sample.stored_libraries VALUES ('\x6c6962', '\x6c6962', '\x23216c7561206e616d653d6c69620a72656469732e72656769737465725f66756e6374696f6e28276f6e65272c2066756e6374696f6e28292072657475726e203120656e6429');
ALTER TABLE ONLY sample.databases
    ADD CONSTRAINT databases_pkey PRIMARY KEY (db);
ALTER TABLE ONLY sample.epochs
    ADD CONSTRAINT epochs_pkey PRIMARY KEY (epoch, sequence);
ALTER TABLE ONLY sample.format
    ADD CONSTRAINT format_pkey PRIMARY KEY (version);
ALTER TABLE ONLY sample.lease
    ADD CONSTRAINT lease_pkey PRIMARY KEY (single);
ALTER TABLE ONLY sample.stored_elements
    ADD CONSTRAINT stored_elements_pkey PRIMARY KEY (value_id, handle);
ALTER TABLE ONLY sample.stored_keys
    ADD CONSTRAINT stored_keys_pkey PRIMARY KEY (space, handle);
ALTER TABLE ONLY sample.stored_libraries
    ADD CONSTRAINT stored_libraries_pkey PRIMARY KEY (handle);
CREATE INDEX stored_keys_expires_ms_idx ON sample.stored_keys USING btree (expires_ms) WHERE (expires_ms IS NOT NULL);
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.databases FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.epochs FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.format FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.functions FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.hashes FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.json_documents FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.keys FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.lease FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.lists FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.live_elements FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.live_keys FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.sets FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.sorted_sets FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_elements FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_keys FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_libraries FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.stream_groups FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.stream_pending FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.streams FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.strings FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
