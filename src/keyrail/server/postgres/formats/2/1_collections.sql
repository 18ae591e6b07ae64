-- Lets the owner use a large collection without reading all of its elements.

-- A collection's extent: the number of its items, members or stream entries. For a list or a stream,
-- all of their IDs lie from `low_id` to `high_id`. The bounds keep a read of either end from
-- scanning the index entries of popped rows, which stay until the next vacuum.
alter table {schema}.stored_keys
    add column element_count bigint, add column low_id bytea, add column high_id bytea;

update {schema}.stored_keys k
set element_count = (select count(*) from {schema}.stored_elements where value_id = k.value_id)
where kind in ('hash', 'set', 'zset');

-- A list's IDs are below c0, and the IDs of a stream's entries are below 02.
update {schema}.stored_keys k set (element_count, low_id, high_id) = (
    select (
        select count(*) from {schema}.stored_elements where value_id = k.value_id and handle < end_id
    ), (
        select handle from {schema}.stored_elements where value_id = k.value_id and handle < end_id
        order by handle limit 1
    ), (
        select handle from {schema}.stored_elements where value_id = k.value_id and handle < end_id
        order by handle desc limit 1
    )
    from decode(case k.kind when 'list' then 'c0' else '02' end, 'hex') end_id
)
where kind in ('list', 'stream');

drop function {schema}.put_headers;
create function {schema}.put_headers(
    space_id bigint, keys bytea[], headers bytea[], expiries bigint[], types bytea[], kinds bytea[],
    value_ids bigint[], sizes bigint[], element_expiries bigint[], element_counts bigint[],
    low_ids bytea[], high_ids bytea[]
) returns void language plpgsql as $$
begin
    insert into {schema}.stored_keys (
        space, handle, long_key, value, expires_ms, type, kind, value_id, size, element_expires_ms,
        element_count, low_id, high_id
    )
    select space_id, {schema}.handle(n.key), {schema}.if_long(n.key), n.header, n.expires_ms,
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

-- Like `put_elements`, for rows that cannot exist yet.
create function {schema}.insert_elements(
    value_ids bigint[], ids bytea[], contents bytea[], numbers double precision[]
) returns void language plpgsql as $$
begin
    insert into {schema}.stored_elements (value_id, handle, long_id, data, number)
    select n.value_id, {schema}.handle(n.id), {schema}.if_long(n.id), n.data, n.number
    from (select unnest(value_ids), unnest(ids), unnest(contents), unnest(numbers))
        n (value_id, id, data, number);
end $$;

create function {schema}.delete_element_ranges(
    value_ids bigint[], low_ids bytea[], high_ids bytea[]
) returns void language plpgsql as $$
begin
    for n in 1..cardinality(value_ids) loop
        delete from {schema}.stored_elements
        where value_id = value_ids[n] and handle between low_ids[n] and high_ids[n];
    end loop;
end $$;
