-- What the owner calls to read values. As in format 1, each query is shaped to use the primary key
-- even if it was planned while its table was empty.

-- Comes first in every read. Behind a pooler, a lagging replica can be promoted without breaking any
-- connection, and its rows would then be mistaken for current ones.
create function {schema}.require_commit(owner_epoch bigint, last_sequence bigint) returns boolean
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    if not exists (
        select from {schema}.epochs where epoch = owner_epoch and sequence = last_sequence
    ) then
        raise 'PostgreSQL is missing data that this gateway committed';
    end if;
    return true;
end $$;

-- The first key's value, and as many more as fit in `max_total_bytes`. `key_number` is the key's
-- position in `keys`. There is one row for each key, and one with an `id` but no `kind` for each
-- element. A value over `max_value_bytes` comes without its elements, and its `id` then holds its
-- size, its element count, its next element expiry and the bounds of its IDs. A table whose header
-- records the order of its members has a higher limit, because that order needs all of them.
drop function {schema}.load;
create function {schema}.load(
    space_id bigint, max_total_bytes bigint, max_value_bytes bigint, keys bytea[]
) returns table (key_number bigint, data bytea, kind text, id bytea, number double precision)
language plpgsql stable
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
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
            from {schema}.stored_keys s
            where space = space_id and handle = {schema}.handle(n.key) offset 0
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
        select * from {schema}.stored_elements where value_id = r.value_id offset 0
    ) e
    where (r.key_number = 1 or r.total_bytes <= max_total_bytes)
        and r.value_id is not null and not r.is_large;
end $$;

-- The first `max_count` elements with handles from `low` to `high`, or the last if `is_reverse` is 1,
-- in that order. They end early with the element at which their IDs and data reach `max_bytes`.
create function {schema}.read_range(
    target_id bigint, max_count bigint, max_bytes bigint, is_reverse bigint, low bytea, high bytea
) returns table (id bytea, data bytea, number double precision)
language plpgsql stable set plan_cache_mode = force_generic_plan
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
begin
    return query
    select e.id, e.data, e.number from (
        select r.*, sum(length(r.id) + length(r.data))
            over (rows between unbounded preceding and 1 preceding) as preceding_bytes
        from (
            (
                select coalesce(s.long_id, s.handle) as id, s.data, s.number
                from {schema}.stored_elements s
                where value_id = target_id and handle between low and high and is_reverse = 0
                order by handle limit max_count
            ) union all (
                select coalesce(s.long_id, s.handle), s.data, s.number
                from {schema}.stored_elements s
                where value_id = target_id and handle between low and high and is_reverse = 1
                order by handle desc limit max_count
            )
        ) r
    ) e where coalesce(e.preceding_bytes, 0) < max_bytes;
end $$;

-- Like `read_range`, but only the number of elements, and the handle of the last one.
create function {schema}.skip_range(
    target_id bigint, max_count bigint, is_reverse bigint, low bytea, high bytea,
    out skipped_count bigint, out last_handle bytea
) language plpgsql stable set plan_cache_mode = force_generic_plan
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
    handles bytea[];
begin
    if is_reverse = 0 then
        handles := array(
            select handle from {schema}.stored_elements
            where value_id = target_id and handle between low and high
            order by handle limit max_count
        );
    else
        handles := array(
            select handle from {schema}.stored_elements
            where value_id = target_id and handle between low and high
            order by handle desc limit max_count
        );
    end if;
    skipped_count := cardinality(handles);
    last_handle := handles[skipped_count];
end $$;

create function {schema}.read_elements(target_id bigint, ids bytea[])
returns table (id bytea, data bytea, number double precision)
language plpgsql stable
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
begin
    return query
    select n.id, e.data, e.number from unnest(ids) n (id), lateral (
        select * from {schema}.stored_elements
        where value_id = target_id and handle = {schema}.handle(n.id) offset 0
    ) e;
end $$;
