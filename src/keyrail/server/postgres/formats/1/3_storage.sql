-- What the owner calls. Functions keep their plans on the server, so the gateway needs no prepared
-- statement or other session state. Each query is shaped to go by the primary key even if it was
-- planned while its table was empty.

-- Comes first in every commit, and holds the epoch's row until the end.
create function {schema}.advance(mine bigint, number bigint) returns void language plpgsql as $$
begin
    perform {schema}.begin_writing(),
        set_config('plan_cache_mode', 'force_generic_plan', true),
        set_config('enable_seqscan', 'off', true),
        set_config('jit', 'off', true);
    update {schema}.epochs set sequence = number
    where epoch = mine and sequence = number - 1 and open;
    if not found then
        raise 'this gateway''s epoch is over';
    end if;
end $$;

create function {schema}.number_databases(dbs bigint[], spaces bigint[]) returns void
language sql as $$
    update {schema}.databases d set space = n.space
    from unnest(dbs, spaces) n (db, space) where d.db = n.db
$$;

create function {schema}.empty_spaces(spaces bigint[]) returns void language sql as $$
    delete from {schema}.stored_keys where space = any (spaces)
$$;

create function {schema}.delete_keys(within bigint, keys bytea[]) returns void
language plpgsql as $$
begin
    delete from {schema}.stored_keys where ctid = any (array(
        select (
            select ctid from {schema}.stored_keys
            where space = within and handle = {schema}.handle(n.key)
        ) from unnest(keys) n (key)
    ));
end $$;

create function {schema}.put_strings(within bigint, keys bytea[], strings bytea[], ends bigint[])
returns void language plpgsql as $$
begin
    insert into {schema}.stored_keys (space, handle, long_key, type, value, expires_ms)
    select within, {schema}.handle(n.key), {schema}.if_long(n.key), 'string', n.string, n.ends
    from unnest(keys, strings, ends) n (key, string, ends)
    on conflict (space, handle) do update set
        value = excluded.value, expires_ms = excluded.expires_ms, type = excluded.type,
        kind = null, value_id = null, size = null, element_expires_ms = null;
end $$;

create function {schema}.put_headers(
    within bigint, keys bytea[], headers bytea[], ends bigint[], types bytea[], kinds bytea[],
    value_ids bigint[], sizes bigint[], element_ends bigint[]
) returns void language plpgsql as $$
begin
    insert into {schema}.stored_keys (
        space, handle, long_key, value, expires_ms, type, kind, value_id, size, element_expires_ms
    )
    select within, {schema}.handle(n.key), {schema}.if_long(n.key), n.header, n.ends,
        convert_from(n.type, 'UTF8'), convert_from(n.kind, 'UTF8'), n.id, n.size, n.element_ends
    from unnest(keys, headers, ends, types, kinds, value_ids, sizes, element_ends)
        n (key, header, ends, type, kind, id, size, element_ends)
    on conflict (space, handle) do update set
        value = excluded.value, expires_ms = excluded.expires_ms, type = excluded.type,
        kind = excluded.kind, value_id = excluded.value_id, size = excluded.size,
        element_expires_ms = excluded.element_expires_ms;
end $$;

create function {schema}.put_expiries(within bigint, keys bytea[], ends bigint[]) returns void
language plpgsql as $$
begin
    for n in 1..cardinality(keys) loop
        update {schema}.stored_keys set expires_ms = ends[n]
        where space = within and handle = {schema}.handle(keys[n]);
    end loop;
end $$;

create function {schema}.delete_values(value_ids bigint[]) returns void language plpgsql as $$
begin
    delete from {schema}.stored_elements where value_id = any (value_ids);
end $$;

create function {schema}.delete_elements(value_ids bigint[], ids bytea[]) returns void
language plpgsql as $$
begin
    delete from {schema}.stored_elements where ctid = any (array(
        select (
            select ctid from {schema}.stored_elements
            where value_id = n.value_id and handle = {schema}.handle(n.id)
        ) from unnest(value_ids, ids) n (value_id, id)
    ));
end $$;

create function {schema}.put_elements(
    value_ids bigint[], ids bytea[], contents bytea[], numbers double precision[]
) returns void language plpgsql as $$
begin
    insert into {schema}.stored_elements (value_id, handle, long_id, data, number)
    select n.value_id, {schema}.handle(n.id), {schema}.if_long(n.id), n.data, n.number
    from unnest(value_ids, ids, contents, numbers) n (value_id, id, data, number)
    on conflict (value_id, handle) do update set data = excluded.data, number = excluded.number;
end $$;

-- An empty source deletes the library.
create function {schema}.put_libraries(names bytea[], sources bytea[]) returns void
language sql as $$
    delete from {schema}.stored_libraries where name = any (names);
    insert into {schema}.stored_libraries
    select {schema}.handle(n.name), n.name, n.source
    from unnest(names, sources) n (name, source) where n.source <> '';
$$;

-- The first key's value, and as many more as fit in `budget` bytes: a row without an id for each,
-- and a row for each element. `place` is the key's position in `keys`.
create function {schema}.load(within bigint, budget bigint, keys bytea[])
returns table (place bigint, data bytea, kind text, id bytea, number double precision)
language plpgsql stable
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
begin
    return query
    with wanted as (
        select n.place, k.value, k.kind, k.value_id,
            sum(coalesce(k.size, length(k.value))) over (order by n.place) as total
        from unnest(keys) with ordinality n (key, place), lateral (
            select * from {schema}.stored_keys
            where space = within and handle = {schema}.handle(n.key) offset 0
        ) k
    )
    select w.place, w.value, w.kind, null, null from wanted w
    where w.place = 1 or w.total <= budget
    union all
    select w.place, e.data, null, coalesce(e.long_id, e.handle), e.number
    from wanted w, lateral (
        select * from {schema}.stored_elements where value_id = w.value_id offset 0
    ) e
    where (w.place = 1 or w.total <= budget) and w.value_id is not null;
end $$;
