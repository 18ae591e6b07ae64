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
CREATE FUNCTION sample.check_outbox_command(arguments bytea[]) RETURNS void
    LANGUAGE plpgsql STABLE
    AS $$
declare
    argument_count integer := cardinality(arguments);
    spec "sample".outbox_catalog;
begin
    if array_ndims(arguments) is distinct from 1 then
        raise 'enqueue needs a command name, followed by its arguments'
            using errcode = 'invalid_parameter_value';
    elsif array_position(arguments, null) is not null then
        raise 'argument % of enqueue is null', array_position(arguments, null)
            using errcode = 'null_value_not_allowed';
    end if;
    arguments := arguments[:];  -- subscripts from 1
    select * into spec from "sample".outbox_catalog
    where name = upper(encode(substr(arguments[1], 1, 64), 'escape') collate "C")
        and strpos(name, ' ') = 0;
    if spec.has_subcommands and argument_count > 1 then
        select * into spec from "sample".outbox_catalog
        where name = spec.name || ' '
            || upper(encode(substr(arguments[2], 1, 64), 'escape') collate "C");
    end if;
    if spec.name is null then
        raise 'enqueue did not receive the name of a command that the gateway supports' using
            errcode = 'invalid_parameter_value',
            hint = 'Pass the name, any subcommand and each argument as separate values.';
    elsif argument_count < abs(spec.arity) or spec.arity between 1 and argument_count - 1 then
        raise 'wrong number of arguments for %: expected % %, got %', spec.name,
            case when spec.arity < 0 then 'at least' else 'exactly' end, abs(spec.arity) - 1,
            argument_count - 1 using errcode = 'invalid_parameter_value';
    elsif spec.refusal is not null then
        raise 'cannot enqueue %: %', spec.name, spec.refusal
            using errcode = 'invalid_parameter_value';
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
CREATE FUNCTION sample.delete_element_ranges(value_ids bigint[], low_ids bytea[], high_ids bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    for n in 1..cardinality(value_ids) loop
        delete from "sample".stored_elements
        where value_id = value_ids[n] and handle between low_ids[n] and high_ids[n];
    end loop;
end $$;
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
CREATE FUNCTION sample.delete_outbox_failure() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    was_deleted boolean;
begin
    perform set_config('keyrail.writing', 'on', true);
    delete from "sample".stored_outbox_failures where id = old.id;
    was_deleted := found;
    perform set_config('keyrail.writing', '', true);
    return case when was_deleted then old end;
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
CREATE FUNCTION sample.enqueue(VARIADIC arguments bytea[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
declare
    totals_setting text := "sample".get_outbox_totals_setting();
    totals bigint[] := coalesce(nullif(current_setting(totals_setting, true), ''), '{0,0}');
    db_text text := coalesce(nullif(trim(current_setting('keyrail.outbox_db', true)), ''), '0');
    argument bytea;
    ignored text;
begin
    perform "sample".check_outbox_command(arguments);
    if db_text !~ '^([0-9]|1[0-5])$' then
        raise 'keyrail.outbox_db must be an integer from 0 to 15, not %', db_text
            using errcode = 'invalid_parameter_value';
    end if;
    totals[1] := totals[1] + 1;
    foreach argument in array arguments loop
        totals[2] := totals[2] + length(argument) + 16;
    end loop;
    if totals[1] > 250000 or totals[2] > 256 << 20 then
        raise 'a transaction can enqueue at most 250000 commands and 256 MiB, '
            'not % commands and % bytes', totals[1], totals[2] using
            errcode = 'program_limit_exceeded', hint = 'Use several transactions.';
    end if;
    ignored := set_config(totals_setting, totals::text, true);
    ignored := set_config('keyrail.writing', 'on', true);
    insert into "sample".outbox_commands values (
        pg_current_xact_id()::text::bigint, clock_timestamp(), totals[1], db_text::smallint,
        arguments[:]
    );
    ignored := set_config('keyrail.writing', '', true);
end $_$;
CREATE FUNCTION sample.enqueue(VARIADIC arguments text[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    perform "sample".enqueue(variadic array(
        select convert_to(argument, 'UTF8') from unnest(arguments) argument
    ));
end $$;
CREATE FUNCTION sample.enqueue_batch(expected_transaction_id text, command_indexes integer[], dbs integer[], arguments bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
declare
    previous_db text := coalesce(current_setting('keyrail.outbox_db', true), '');
    command record;
    ignored text;
begin
    if pg_current_xact_id()::text <> expected_transaction_id then
        raise 'the transaction ended inside the keyrail.outbox block, so nothing was enqueued' using
            errcode = 'invalid_transaction_state',
            hint = 'Commit after the block, and do not use the AUTOCOMMIT isolation level.';
    end if;
    for command in
        select n.db, array_agg(n.argument order by n.ordinal) as parts
        from unnest(command_indexes, dbs, arguments) with ordinality
            n (command_index, db, argument, ordinal)
        group by n.command_index, n.db order by n.command_index
    loop
        ignored := set_config('keyrail.outbox_db', command.db::text, true);
        perform "sample".enqueue(variadic command.parts);
    end loop;
    ignored := set_config('keyrail.outbox_db', previous_db, true);
end $$;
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
CREATE FUNCTION sample.fail_outbox_transaction(commit_order bigint, error text) RETURNS boolean
    LANGUAGE plpgsql STRICT
    AS $$
declare
    was_pending boolean;
begin
    perform "sample".begin_writing();
    update "sample".outbox_commits t set error = fail_outbox_transaction.error
    where t.commit_order = fail_outbox_transaction.commit_order;
    was_pending := found;
    perform set_config('keyrail.writing', '', true);
    return was_pending;
end $$;
CREATE FUNCTION sample.get_outbox_channel() RETURNS text
    LANGUAGE sql STABLE
    AS $$
    select 'keyrail_outbox_' || '"sample".outbox_commands'::regclass::oid::text
$$;
CREATE FUNCTION sample.get_outbox_totals_setting() RETURNS text
    LANGUAGE sql STABLE
    AS $$
    select 'keyrail.outbox_totals_' || '"sample".outbox_commands'::regclass::oid::text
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
CREATE FUNCTION sample.insert_elements(value_ids bigint[], ids bytea[], contents bytea[], numbers double precision[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    insert into "sample".stored_elements (value_id, handle, long_id, data, number)
    select n.value_id, "sample".handle(n.id), "sample".if_long(n.id), n.data, n.number
    from (select unnest(value_ids), unnest(ids), unnest(contents), unnest(numbers))
        n (value_id, id, data, number);
end $$;
CREATE FUNCTION sample.is_acl_file_outdated(file_digest text) RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    select exists (
        select from "sample".acl_files
        where file_digest is null
            or epoch > (select epoch from "sample".acl_files where digest = file_digest)
    )
$$;
CREATE FUNCTION sample.last_stream_entries(key bytea, max_count integer, db integer DEFAULT 0) RETURNS TABLE(id text, fields text[], id_bytes bytea, fields_bytes bytea[])
    LANGUAGE sql STABLE STRICT SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $_$
    select "sample".as_stream_id(e.handle, 2),
        array(select "sample".as_text(part) from unnest("sample".each_counted(e.data)) part),
        substr(e.handle, 2), "sample".each_counted(e.data)
    from "sample".stored_elements e
    where e.handle < decode('02', 'hex') and e.value_id = (
        select k.value_id from "sample".live_keys k
        where k.db = $3 and k.handle = "sample".handle($1) and k.kind = 'stream'
    )
    order by e.handle desc limit max_count
$_$;
CREATE FUNCTION sample.lease_mark() RETURNS bigint
    LANGUAGE sql STABLE
    AS $$
    select case when epoch is null then 0 else extract(epoch from renewed_at) * 1000000 end::bigint
    from "sample".lease
$$;
CREATE FUNCTION sample.load(space_id bigint, max_total_bytes bigint, max_value_bytes bigint, keys bytea[]) RETURNS TABLE(key_number bigint, data bytea, kind text, id bytea, number double precision)
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
begin
    return query
    with requested as (
        select n.key_number, k.*,
            sum(case when k.is_large then 0 else coalesce(k.size, length(k.value)) end)
                over (order by n.key_number) as total_bytes
        from unnest(keys) with ordinality n (key, key_number), lateral (
            select s.*, s.kind is not null and s.size > max_value_bytes
                and not (s.kind in ('hash', 'set') and s.value <> '' and s.size < 1 << 20)
                as is_large
            from "sample".stored_keys s
            where space = space_id and handle = "sample".handle(n.key) offset 0
        ) k
    )
    select r.key_number, r.value, r.kind, case when r.is_large then
        int8send(r.size) || int8send(coalesce(r.element_count, 0))
            || int8send(coalesce(r.element_expires_ms, 0)) || coalesce(r.low_id || r.high_id, '')
    end, null from requested r
    where r.key_number = 1 or (r.total_bytes <= max_total_bytes and not r.is_large)
    union all
    select r.key_number, e.data, null, coalesce(e.long_id, e.handle), e.number
    from requested r, lateral (
        select * from "sample".stored_elements where value_id = r.value_id offset 0
    ) e
    where (r.key_number = 1 or r.total_bytes <= max_total_bytes)
        and r.value_id is not null and not r.is_large;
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
CREATE FUNCTION sample.outbox_uses_notify() RETURNS boolean
    LANGUAGE sql STABLE
    AS $$
    select current_setting('max_prepared_transactions') = '0'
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
CREATE FUNCTION sample.put_headers(space_id bigint, keys bytea[], headers bytea[], expiries bigint[], types bytea[], kinds bytea[], value_ids bigint[], sizes bigint[], element_expiries bigint[], element_counts bigint[], low_ids bytea[], high_ids bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    insert into "sample".stored_keys (
        space, handle, long_key, value, expires_ms, type, kind, value_id, size, element_expires_ms,
        element_count, low_id, high_id
    )
    select space_id, "sample".handle(n.key), "sample".if_long(n.key), n.header, n.expires_ms,
        convert_from(n.type, 'UTF8'), convert_from(n.kind, 'UTF8'), n.value_id, n.size,
        n.element_expires_ms, n.element_count, n.low_id, n.high_id
    from unnest(
        keys, headers, expiries, types, kinds, value_ids, sizes, element_expiries, element_counts,
        low_ids, high_ids
    ) n (
        key, header, expires_ms, type, kind, value_id, size, element_expires_ms, element_count,
        low_id, high_id
    )
    on conflict (space, handle) do update set
        value = excluded.value, expires_ms = excluded.expires_ms, type = excluded.type,
        kind = excluded.kind, value_id = excluded.value_id, size = excluded.size,
        element_expires_ms = excluded.element_expires_ms, element_count = excluded.element_count,
        low_id = excluded.low_id, high_id = excluded.high_id;
end $$;
CREATE FUNCTION sample.put_libraries(names bytea[], sources bytea[]) RETURNS void
    LANGUAGE sql
    AS $$
    delete from "sample".stored_libraries where name = any (names);
    insert into "sample".stored_libraries
    select "sample".handle(n.name), n.name, n.source
    from unnest(names, sources) n (name, source) where n.source <> '';
$$;
CREATE FUNCTION sample.put_outbox_attempts(target_order bigint, new_count bigint, new_error text) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    perform "sample".begin_writing();
    update "sample".outbox_commits set attempt_count = new_count, last_error = new_error
    where commit_order = target_order;
end $$;
CREATE FUNCTION sample.put_outbox_results(commit_orders bigint[], ordinals bigint[], errors bytea[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
declare
    finished_orders bigint[] := array(
        select n.commit_order from unnest(commit_orders, ordinals) n (commit_order, ordinal)
        where n.ordinal = 0
    );
    transaction_ids bigint[];
begin
    if cardinality(finished_orders) < cardinality(commit_orders) then
        insert into "sample".stored_outbox_failures
            (transaction_id, enqueued_at, failed_at, ordinal, db, error, arguments)
        select c.transaction_id, c.enqueued_at, now(), c.ordinal, c.db, n.error, c.arguments
        from unnest(commit_orders, ordinals, errors) n (commit_order, ordinal, error), lateral (
            select * from "sample".outbox_commands
            where ordinal = n.ordinal and transaction_id = (
                select transaction_id from "sample".outbox_commits
                where commit_order = n.commit_order
            ) offset 0
        ) c;
        delete from "sample".stored_outbox_failures
        where id <= (select max(id) - 1000000 from "sample".stored_outbox_failures);
    end if;
    with deleted as (
        delete from "sample".outbox_commits where commit_order = any (finished_orders)
        returning transaction_id
    )
    select array(select transaction_id from deleted) into transaction_ids;
    if cardinality(transaction_ids) <> cardinality(finished_orders) then
        raise 'PostgreSQL is missing an outbox transaction that this gateway has read';
    end if;
    delete from "sample".outbox_commands where transaction_id = any (transaction_ids);
end $$;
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
CREATE FUNCTION sample.read_elements(target_id bigint, ids bytea[]) RETURNS TABLE(id bytea, data bytea, number double precision)
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
begin
    return query
    select n.id, e.data, e.number from unnest(ids) n (id), lateral (
        select * from "sample".stored_elements
        where value_id = target_id and handle = "sample".handle(n.id) offset 0
    ) e;
end $$;
CREATE FUNCTION sample.read_outbox(max_commands bigint, max_bytes bigint, range_starts bigint[], range_ends bigint[]) RETURNS TABLE(commit_order bigint, error text, db smallint, arguments bytea[])
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
begin
    return query
    with oldest as (
        select t.commit_order, t.transaction_id, t.error,
            sum(t.command_count) over preceding_rows - t.command_count as preceding_commands,
            sum(t.byte_count) over preceding_rows - t.byte_count as preceding_bytes
        from unnest(range_starts, range_ends) r (range_start, range_end), lateral (
            select * from "sample".outbox_commits o
            where o.commit_order >= r.range_start and o.commit_order < r.range_end
            order by o.commit_order limit max_commands
        ) t
        window preceding_rows as (order by t.commit_order)
    )
    select t.commit_order, t.error, c.db, case when t.error is null then c.arguments else '{}' end
    from oldest t, lateral (
        select * from "sample".outbox_commands where transaction_id = t.transaction_id offset 0
    ) c
    where t.preceding_commands < max_commands and t.preceding_bytes < max_bytes
    order by t.commit_order, c.ordinal;
end $$;
CREATE FUNCTION sample.read_range(target_id bigint, max_count bigint, max_bytes bigint, is_reverse bigint, low bytea, high bytea) RETURNS TABLE(id bytea, data bytea, number double precision)
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
begin
    return query
    select e.id, e.data, e.number from (
        select r.*, sum(length(r.id) + length(r.data))
            over (rows between unbounded preceding and 1 preceding) as preceding_bytes
        from (
            (
                select coalesce(s.long_id, s.handle) as id, s.data, s.number
                from "sample".stored_elements s
                where value_id = target_id and handle between low and high and is_reverse = 0
                order by handle limit max_count
            ) union all (
                select coalesce(s.long_id, s.handle), s.data, s.number
                from "sample".stored_elements s
                where value_id = target_id and handle between low and high and is_reverse = 1
                order by handle desc limit max_count
            )
        ) r
    ) e where coalesce(e.preceding_bytes, 0) < max_bytes;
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
CREATE FUNCTION sample.record_acl_file(file_digest text, owned_epoch bigint) RETURNS void
    LANGUAGE plpgsql STRICT
    AS $$
begin
    perform "sample".begin_writing();
    insert into "sample".acl_files as f values (file_digest, owned_epoch)
    on conflict (digest) do update set epoch = greatest(f.epoch, excluded.epoch);
end $$;
CREATE FUNCTION sample.record_outbox_commit() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    totals bigint[] := coalesce(
        nullif(current_setting("sample".get_outbox_totals_setting(), true), ''), '{1,0}'
    );
    ignored text := set_config('keyrail.writing', 'on', true);
begin
    insert into "sample".outbox_commits (transaction_id, command_count, byte_count)
    values (new.transaction_id, totals[1], totals[2]);
    ignored := set_config('keyrail.writing', '', true);
    -- Transactions that notify commit one at a time, so only one of a concurrent set does.
    if "sample".outbox_uses_notify()
        and pg_try_advisory_xact_lock(hashtextextended("sample".get_outbox_channel(), 0))
    then
        perform pg_notify("sample".get_outbox_channel(), '');
    end if;
    return null;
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
CREATE FUNCTION sample.register_gateway(gateway_host text, gateway_port integer, owned_epoch bigint) RETURNS json
    LANGUAGE plpgsql
    AS $$
begin
    if not exists (
        select from "sample".gateways
        where (host, port) = (gateway_host, gateway_port) and epoch >= owned_epoch
            and seen_at between now() - interval '1 second' and now()
    ) then
        -- A lost row is written again, so the commit need not wait for a disk or a replica.
        perform set_config('keyrail.writing', 'on', true),
            set_config('synchronous_commit', 'off', true);
        insert into "sample".gateways as g values (gateway_host, gateway_port, owned_epoch, now())
        on conflict (host, port) do update
        set epoch = greatest(g.epoch, excluded.epoch), seen_at = excluded.seen_at;
        delete from "sample".gateways where ctid = any (array(
            select ctid from "sample".gateways where seen_at < now() - interval '1 hour'
            for update skip locked
        ));
    end if;
    return (
        select json_agg(json_build_object(
            'host', g.host,
            'port', g.port,
            'epoch', g.epoch,
            'is_running', g.seen_at > now() - interval '5 seconds',
            'is_owner', coalesce(g.epoch = l.epoch and l.renewed_at > now() - interval '3 seconds', false)
        ) order by g.host, g.port)
        from "sample".gateways g, "sample".lease l
    );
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
CREATE FUNCTION sample.require_commit(owner_epoch bigint, last_sequence bigint) RETURNS boolean
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
begin
    if not exists (
        select from "sample".epochs where epoch = owner_epoch and sequence = last_sequence
    ) then
        raise 'PostgreSQL is missing data that this gateway committed';
    end if;
    return true;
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
CREATE FUNCTION sample.skip_range(target_id bigint, max_count bigint, is_reverse bigint, low bytea, high bytea, OUT skipped_count bigint, OUT last_handle bytea) RETURNS record
    LANGUAGE plpgsql STABLE
    SET plan_cache_mode TO 'force_generic_plan'
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
declare
    handles bytea[];
begin
    if is_reverse = 0 then
        handles := array(
            select handle from "sample".stored_elements
            where value_id = target_id and handle between low and high
            order by handle limit max_count
        );
    else
        handles := array(
            select handle from "sample".stored_elements
            where value_id = target_id and handle between low and high
            order by handle desc limit max_count
        );
    end if;
    skipped_count := cardinality(handles);
    last_handle := handles[skipped_count];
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
CREATE TABLE sample.acl_files (
    digest text NOT NULL,
    epoch bigint NOT NULL
);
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
CREATE TABLE sample.gateways (
    host text NOT NULL,
    port integer NOT NULL,
    epoch bigint NOT NULL,
    seen_at timestamp with time zone NOT NULL
)
WITH (vacuum_truncate='false');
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
    value bytea NOT NULL,
    element_count bigint,
    low_id bytea,
    high_id bytea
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
    e.handle AS id,
    e.data,
    e.number
   FROM (sample.live_keys k
     JOIN sample.stored_elements e USING (value_id))
  WHERE (e.long_id IS NULL)
UNION ALL
 SELECT k.db,
    k.key,
    k.key_bytes,
    k.expires_at,
    k.handle,
    k.kind,
    e.long_id AS id,
    e.data,
    e.number
   FROM (sample.live_keys k
     JOIN sample.stored_elements e USING (value_id))
  WHERE (e.long_id IS NOT NULL);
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
CREATE TABLE sample.outbox_catalog (
    name text NOT NULL COLLATE pg_catalog."C",
    arity integer NOT NULL,
    has_subcommands boolean NOT NULL,
    refusal text
);
CREATE TABLE sample.outbox_commands (
    transaction_id bigint NOT NULL,
    enqueued_at timestamp with time zone NOT NULL,
    ordinal integer NOT NULL,
    db smallint NOT NULL,
    arguments bytea[] NOT NULL
)
WITH (vacuum_truncate='false');
CREATE TABLE sample.outbox_commits (
    commit_order bigint NOT NULL,
    transaction_id bigint NOT NULL,
    command_count bigint NOT NULL,
    byte_count bigint NOT NULL,
    attempt_count bigint DEFAULT 0 NOT NULL,
    last_error text,
    error text
)
WITH (vacuum_truncate='false');
ALTER TABLE sample.outbox_commits ALTER COLUMN commit_order ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME sample.outbox_commits_commit_order_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE sample.stored_outbox_failures (
    id bigint NOT NULL,
    transaction_id bigint NOT NULL,
    enqueued_at timestamp with time zone NOT NULL,
    failed_at timestamp with time zone NOT NULL,
    ordinal integer NOT NULL,
    db smallint NOT NULL,
    error bytea NOT NULL,
    arguments bytea[] NOT NULL
);
CREATE VIEW sample.outbox_failures AS
 SELECT stored_outbox_failures.id,
    stored_outbox_failures.transaction_id,
    stored_outbox_failures.ordinal,
    stored_outbox_failures.enqueued_at,
    stored_outbox_failures.failed_at,
    stored_outbox_failures.db,
    ARRAY( SELECT sample.as_text(argument.argument) AS as_text
           FROM unnest(stored_outbox_failures.arguments) argument(argument)) AS command,
    COALESCE(sample.as_text(stored_outbox_failures.error), encode(stored_outbox_failures.error, 'escape'::text)) AS error,
    stored_outbox_failures.arguments AS command_bytes
   FROM sample.stored_outbox_failures;
CREATE VIEW sample.outbox_pending AS
 SELECT t.commit_order,
    c.transaction_id,
    c.ordinal,
    c.enqueued_at,
    c.db,
    ARRAY( SELECT sample.as_text(argument.argument) AS as_text
           FROM unnest(c.arguments) argument(argument)) AS command,
    c.arguments AS command_bytes
   FROM (sample.outbox_commands c
     LEFT JOIN sample.outbox_commits t USING (transaction_id));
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
ALTER TABLE sample.stored_outbox_failures ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME sample.stored_outbox_failures_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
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
INSERT INTO sample.epochs VALUES (1799537201022, 18, false);
INSERT INTO sample.format VALUES (2);
INSERT INTO sample.gateways VALUES ('127.0.0.1', 12456, 1799537201022, '2027-01-09 23:26:41.644157+00');
INSERT INTO sample.lease VALUES (true, NULL, '2027-01-09 23:26:42.081223+00');
INSERT INTO sample.outbox_catalog VALUES ('APPEND', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('DECR', 2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('DECRBY', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('DELIFEQ', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('DIGEST', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GET', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GETDEL', 2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('GETEX', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('GETRANGE', 4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GETSET', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('INCR', 2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('INCRBY', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('INCRBYFLOAT', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LCS', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('MGET', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('MSET', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('MSETNX', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PSETEX', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SET', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SETEX', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SETNX', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SETRANGE', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('STRLEN', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SUBSTR', 4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('COPY', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('DEL', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('DUMP', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('EXISTS', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('EXPIRE', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('EXPIREAT', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('EXPIRETIME', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('KEYS', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('MIGRATE', -6, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MOVE', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('OBJECT', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('OBJECT ENCODING', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('OBJECT FREQ', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('OBJECT HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('OBJECT IDLETIME', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('OBJECT REFCOUNT', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PERSIST', 2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PEXPIRE', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PEXPIREAT', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PEXPIRETIME', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('PTTL', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('RANDOMKEY', 1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('RENAME', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('RENAMENX', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('RESTORE', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SCAN', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SORT', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SORT_RO', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TOUCH', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TTL', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TYPE', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('UNLINK', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('WAIT', 3, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('WAITAOF', 4, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('HDEL', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HEXISTS', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HEXPIRE', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HEXPIREAT', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HEXPIRETIME', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HGET', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HGETALL', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HGETDEL', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HGETEX', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HINCRBY', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HINCRBYFLOAT', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HKEYS', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HLEN', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HMGET', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HMSET', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HPERSIST', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HPEXPIRE', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HPEXPIREAT', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HPEXPIRETIME', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HPTTL', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HRANDFIELD', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HSCAN', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HSET', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HSETEX', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HSETNX', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('HSTRLEN', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HTTL', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HVALS', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BLMOVE', 6, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('BLMPOP', -5, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('BLPOP', -3, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('BRPOP', -3, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('BRPOPLPUSH', 4, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('LINDEX', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('LINSERT', 5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LLEN', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('LMOVE', 5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LMPOP', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LPOP', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LPOS', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('LPUSH', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LPUSHX', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LRANGE', 4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('LREM', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LSET', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('LTRIM', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('RPOP', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('RPOPLPUSH', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('RPUSH', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('RPUSHX', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SADD', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SCARD', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SDIFF', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SDIFFSTORE', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SINTER', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SINTERCARD', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SINTERSTORE', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SISMEMBER', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SMEMBERS', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SMISMEMBER', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SMOVE', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SPOP', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SRANDMEMBER', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SREM', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SSCAN', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SUNION', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SUNIONSTORE', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BZMPOP', -5, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('BZPOPMAX', -3, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('BZPOPMIN', -3, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('ZADD', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZCARD', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZCOUNT', 4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZDIFF', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZDIFFSTORE', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZINCRBY', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZINTER', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZINTERCARD', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZINTERSTORE', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZLEXCOUNT', 4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZMPOP', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZMSCORE', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZPOPMAX', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZPOPMIN', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZRANDMEMBER', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZRANGE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZRANGEBYLEX', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZRANGEBYSCORE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZRANGESTORE', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZRANK', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZREM', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZREMRANGEBYLEX', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZREMRANGEBYRANK', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZREMRANGEBYSCORE', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('ZREVRANGE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZREVRANGEBYLEX', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZREVRANGEBYSCORE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZREVRANK', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZSCAN', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZSCORE', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZUNION', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('ZUNIONSTORE', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XACK', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XADD', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XAUTOCLAIM', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XCLAIM', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XDEL', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XGROUP', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XGROUP CREATE', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XGROUP CREATECONSUMER', 5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XGROUP DELCONSUMER', 5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XGROUP DESTROY', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XGROUP HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XGROUP SETID', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XINFO', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XINFO CONSUMERS', 4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XINFO GROUPS', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XINFO HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XINFO STREAM', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('XLEN', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('XPENDING', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('XRANGE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('XREAD', -4, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('XREADGROUP', -7, false, 'it is a blocking command');
INSERT INTO sample.outbox_catalog VALUES ('XREVRANGE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('XSETID', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('XTRIM', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BITCOUNT', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BITFIELD', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BITFIELD_RO', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BITOP', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BITPOS', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GETBIT', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SETBIT', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PFADD', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PFCOUNT', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('PFDEBUG', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PFMERGE', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PFSELFTEST', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('GEOADD', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('GEODIST', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GEOHASH', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GEOPOS', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GEORADIUS', -6, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('GEORADIUS_RO', -6, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GEORADIUSBYMEMBER', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('GEORADIUSBYMEMBER_RO', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GEOSEARCH', -7, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('GEOSEARCHSTORE', -8, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PSUBSCRIBE', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('PUBLISH', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB CHANNELS', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB NUMPAT', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB NUMSUB', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB SHARDCHANNELS', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUBSUB SHARDNUMSUB', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PUNSUBSCRIBE', -1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SPUBLISH', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('SSUBSCRIBE', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SUBSCRIBE', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SUNSUBSCRIBE', -1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('UNSUBSCRIBE', -1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('DISCARD', 1, false, 'the commands of one SQL transaction are already atomic');
INSERT INTO sample.outbox_catalog VALUES ('EXEC', 1, false, 'the commands of one SQL transaction are already atomic');
INSERT INTO sample.outbox_catalog VALUES ('MULTI', 1, false, 'the commands of one SQL transaction are already atomic');
INSERT INTO sample.outbox_catalog VALUES ('UNWATCH', 1, false, 'the commands of one SQL transaction are already atomic');
INSERT INTO sample.outbox_catalog VALUES ('WATCH', -2, false, 'the commands of one SQL transaction are already atomic');
INSERT INTO sample.outbox_catalog VALUES ('EVAL', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('EVAL_RO', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('EVALSHA', -3, false, 'a failover empties the script cache, so use EVAL or FCALL');
INSERT INTO sample.outbox_catalog VALUES ('EVALSHA_RO', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('FCALL', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('FCALL_RO', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION DELETE', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION DUMP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION FLUSH', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION KILL', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION LIST', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION LOAD', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION RESTORE', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FUNCTION STATS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT DEBUG', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT EXISTS', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT FLUSH', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT KILL', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT LOAD', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('SCRIPT SHOW', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('AUTH', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT CACHING', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT CAPA', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT GETNAME', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT GETREDIR', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT ID', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT IMPORT-SOURCE', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT INFO', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT KILL', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT LIST', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT NO-EVICT', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT NO-TOUCH', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT PAUSE', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT REPLY', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT SETINFO', 4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT SETNAME', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT TRACKING', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT TRACKINGINFO', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT UNBLOCK', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLIENT UNPAUSE', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ECHO', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('HELLO', -1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('PING', -1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('QUIT', -1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('RESET', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SELECT', 2, false, 'use the setting keyrail.outbox_db to choose a database');
INSERT INTO sample.outbox_catalog VALUES ('ASKING', 1, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER ADDSLOTS', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER ADDSLOTSRANGE', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER BUMPEPOCH', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER COUNT-FAILURE-REPORTS', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER COUNTKEYSINSLOT', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER DELSLOTS', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER DELSLOTSRANGE', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER FAILOVER', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER FLUSHSLOTS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER FORGET', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER GETKEYSINSLOT', 4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER INFO', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER KEYSLOT', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER LINKS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER MEET', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER MYID', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER MYSHARDID', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER NODES', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER REPLICAS', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER REPLICATE', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER RESET', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER SAVECONFIG', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER SET-CONFIG-EPOCH', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER SETSLOT', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER SHARDS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER SLAVES', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CLUSTER SLOTS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('READONLY', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('READWRITE', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL CAT', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL DELUSER', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL DRYRUN', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL GENPASS', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL GETUSER', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL LIST', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL LOAD', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL LOG', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL SAVE', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL SETUSER', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL USERS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ACL WHOAMI', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('BGREWRITEAOF', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('BGSAVE', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND', -1, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND COUNT', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND DOCS', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND GETKEYS', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND GETKEYSANDFLAGS', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND INFO', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('COMMAND LIST', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CONFIG', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CONFIG GET', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CONFIG HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CONFIG RESETSTAT', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CONFIG REWRITE', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('CONFIG SET', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('DBSIZE', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('DEBUG', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FAILOVER', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FLUSHALL', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('FLUSHDB', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('INFO', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LASTSAVE', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY DOCTOR', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY GRAPH', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY HISTOGRAM', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY HISTORY', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY LATEST', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LATENCY RESET', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('LOLWUT', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY DOCTOR', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY MALLOC-STATS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY PURGE', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY STATS', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MEMORY USAGE', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MODULE', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MODULE HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MODULE LIST', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MODULE LOAD', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MODULE LOADEX', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MODULE UNLOAD', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('MONITOR', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('PSYNC', -3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('REPLCONF', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('REPLICAOF', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('RESTORE-ASKING', -4, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('ROLE', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SAVE', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SHUTDOWN', -1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SLAVEOF', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SLOWLOG', -2, true, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SLOWLOG GET', -2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SLOWLOG HELP', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SLOWLOG LEN', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SLOWLOG RESET', 2, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SWAPDB', 3, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('SYNC', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('TIME', 1, false, 'it is an administrative command');
INSERT INTO sample.outbox_catalog VALUES ('JSON.ARRAPPEND', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.ARRINDEX', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.ARRINSERT', -5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.ARRLEN', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.ARRPOP', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.ARRTRIM', 5, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.CLEAR', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.DEBUG', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.DEL', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.FORGET', -2, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.GET', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.MERGE', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.MGET', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.MSET', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.NUMINCRBY', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.NUMMULTBY', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.NUMPOWBY', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.OBJKEYS', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.OBJLEN', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.RESP', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.SET', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.STRAPPEND', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.STRLEN', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('JSON.TOGGLE', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('JSON.TYPE', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('FT.AGGREGATE', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('FT.INFO', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('FT.SEARCH', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.GET', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.INFO', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.MGET', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.MRANGE', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.MREVRANGE', -5, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.QUERYINDEX', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.RANGE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TS.REVRANGE', -4, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BF.ADD', 3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BF.CARD', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BF.DEBUG', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BF.EXISTS', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BF.INFO', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BF.INSERT', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BF.LOADCHUNK', 4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BF.MADD', -3, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BF.MEXISTS', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('BF.RESERVE', -4, false, NULL);
INSERT INTO sample.outbox_catalog VALUES ('BF.SCANDUMP', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CF.COUNT', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CF.EXISTS', 3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CF.INFO', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CF.MEXISTS', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CMS.INFO', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('CMS.QUERY', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TOPK.INFO', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TOPK.LIST', -2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TOPK.QUERY', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.BYRANK', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.BYREVRANK', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.CDF', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.INFO', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.MAX', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.MIN', 2, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.QUANTILE', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.RANK', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.REVRANK', -3, false, 'it is not a write, and the outbox discards replies');
INSERT INTO sample.outbox_catalog VALUES ('TDIGEST.TRIMMED_MEAN', 4, false, 'it is not a write, and the outbox discards replies');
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
INSERT INTO sample.stored_elements VALUES (8, 1799537201986, '\x030000000567726f7570616e6e', NULL, '\x000001a2fcc69342');
INSERT INTO sample.stored_elements VALUES (8, 1799537201986, '\x040000000567726f757000000000000000010000000000000001', NULL, '\x0000000000000001616e6e');
INSERT INTO sample.stored_keys VALUES (9000000000000, NULL, NULL, NULL, 0, '\x74657874', NULL, 'string', NULL, '\xc3a9', NULL, NULL, NULL);
INSERT INTO sample.stored_keys VALUES (NULL, NULL, NULL, NULL, 0, '\x6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b2d330bc98435ecd7cb32a036c14399b2ca5136f8e6f0bd5ccd2062cd04f2f944', '\x6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b', 'string', NULL, '\x6c6f6e67', NULL, NULL, NULL);
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 1, 624, 0, '\x646f63756d656e74', NULL, 'ReJSON-RL', 'json', '\x5b312c6e756c6c5d', 0, '\x', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 2, 641, 0, '\x66696c746572', NULL, 'MBbloom--', 'bloom', '\x01000000000000000100000005000000020000009000000000000000800400000000000001000000000000007b14ae47e17a743fe9862fb2350e264008000000640000000000000000', 0, '\x', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 3, 1392, 0, '\x62697473', NULL, 'string', 'buffer', '\x', 0, '\x', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, NULL, NULL, 0, '\x736b65746368', NULL, 'string', NULL, '\x48594c4c01000000000000000000008060f38050b1844bfb80425a', NULL, NULL, NULL);
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 4, 303, 0, '\x6c697374', NULL, 'list', 'list', '\x', 3, '\x800000000000000000000000', '\x800000000000000100000000');
INSERT INTO sample.stored_keys VALUES (NULL, 9000000000000, 5, 905, 0, '\x68617368', NULL, 'hash', 'hash', '\x020100', 3, '\x', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 6, 202, 0, '\x736574', NULL, 'set', 'set', '\x0100', 2, '\x', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 7, 202, 0, '\x7a736574', NULL, 'zset', 'zset', '\x', 2, '\x', '\x');
INSERT INTO sample.stored_keys VALUES (NULL, NULL, 8, 3705, 0, '\x73747265616d', NULL, 'stream', 'stream', '\x00000000000000020000000000000001000000000000000000000000000000000000000000000002', 2, '\x0100000000000000010000000000000001', '\x0100000000000000020000000000000001');
INSERT INTO sample.stored_libraries VALUES ('\x6c6962', '\x6c6962', '\x23216c7561206e616d653d6c69620a72656469732e72656769737465725f66756e6374696f6e28276f6e65272c2066756e6374696f6e28292072657475726e203120656e6429');
SELECT pg_catalog.setval('sample.outbox_commits_commit_order_seq', 1, false);
SELECT pg_catalog.setval('sample.stored_outbox_failures_id_seq', 1, false);
ALTER TABLE ONLY sample.acl_files
    ADD CONSTRAINT acl_files_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY sample.databases
    ADD CONSTRAINT databases_pkey PRIMARY KEY (db);
ALTER TABLE ONLY sample.epochs
    ADD CONSTRAINT epochs_pkey PRIMARY KEY (epoch, sequence);
ALTER TABLE ONLY sample.format
    ADD CONSTRAINT format_pkey PRIMARY KEY (version);
ALTER TABLE ONLY sample.gateways
    ADD CONSTRAINT gateways_pkey PRIMARY KEY (host, port);
ALTER TABLE ONLY sample.lease
    ADD CONSTRAINT lease_pkey PRIMARY KEY (single);
ALTER TABLE ONLY sample.outbox_catalog
    ADD CONSTRAINT outbox_catalog_pkey PRIMARY KEY (name);
ALTER TABLE ONLY sample.outbox_commands
    ADD CONSTRAINT outbox_commands_pkey PRIMARY KEY (transaction_id, ordinal);
ALTER TABLE ONLY sample.outbox_commits
    ADD CONSTRAINT outbox_commits_pkey PRIMARY KEY (commit_order);
ALTER TABLE ONLY sample.stored_elements
    ADD CONSTRAINT stored_elements_pkey PRIMARY KEY (value_id, handle);
ALTER TABLE ONLY sample.stored_keys
    ADD CONSTRAINT stored_keys_pkey PRIMARY KEY (space, handle);
ALTER TABLE ONLY sample.stored_libraries
    ADD CONSTRAINT stored_libraries_pkey PRIMARY KEY (handle);
ALTER TABLE ONLY sample.stored_outbox_failures
    ADD CONSTRAINT stored_outbox_failures_pkey PRIMARY KEY (id);
CREATE INDEX stored_elements_value_id_idx ON sample.stored_elements USING btree (value_id) WHERE (long_id IS NOT NULL);
CREATE INDEX stored_keys_expires_ms_idx ON sample.stored_keys USING btree (expires_ms) WHERE (expires_ms IS NOT NULL);
CREATE TRIGGER delete_outbox_failure INSTEAD OF DELETE ON sample.outbox_failures FOR EACH ROW EXECUTE FUNCTION sample.delete_outbox_failure();
CREATE CONSTRAINT TRIGGER record_outbox_commit AFTER INSERT ON sample.outbox_commands DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN ((new.ordinal = 1)) EXECUTE FUNCTION sample.record_outbox_commit();
ALTER TABLE sample.outbox_commands ENABLE ALWAYS TRIGGER record_outbox_commit;
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.acl_files FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.databases FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.epochs FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.format FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.functions FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.gateways FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.hashes FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.json_documents FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.keys FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.lease FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.lists FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.live_elements FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.live_keys FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.outbox_catalog FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.outbox_commands FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.outbox_commits FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR UPDATE ON sample.outbox_failures FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.outbox_pending FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.sets FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.sorted_sets FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_elements FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_keys FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_libraries FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON sample.stored_outbox_failures FOR EACH STATEMENT WHEN ((current_setting('keyrail.writing'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.stream_groups FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.stream_pending FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.streams FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
CREATE TRIGGER refuse_write INSTEAD OF INSERT OR DELETE OR UPDATE ON sample.strings FOR EACH ROW EXECUTE FUNCTION sample.refuse_write();
REVOKE ALL ON FUNCTION sample.delete_outbox_failure() FROM PUBLIC;
REVOKE ALL ON FUNCTION sample.enqueue(VARIADIC arguments bytea[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION sample.enqueue(VARIADIC arguments text[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION sample.last_stream_entries(key bytea, max_count integer, db integer) FROM PUBLIC;
REVOKE ALL ON FUNCTION sample.record_outbox_commit() FROM PUBLIC;
