-- Index lookups for one element of a collection, and for the end of a stream.

-- An ID under 512 bytes is its own handle. With a branch for each case, a filter on `id`, and so on
-- `field_bytes` or `member_bytes`, becomes a condition on the primary key.
create index on {schema}.stored_elements (value_id) where long_id is not null;

create or replace view {schema}.live_elements as
select k.db, k.key, k.key_bytes, k.expires_at, k.handle, k.kind, e.handle as id, e.data, e.number
from {schema}.live_keys k join {schema}.stored_elements e using (value_id)
where e.long_id is null
union all
select k.db, k.key, k.key_bytes, k.expires_at, k.handle, k.kind, e.long_id, e.data, e.number
from {schema}.live_keys k join {schema}.stored_elements e using (value_id)
where e.long_id is not null;

-- The newest `max_count` entries of a stream, newest first. The `streams` view cannot do this with
-- an index, because the planner does not carry the order of a join's inner side to its result.
-- Like a view, it runs with its owner's rights, and others need a grant.
create function {schema}.last_stream_entries(key bytea, max_count integer, db integer = 0)
returns table (id text, fields text[], id_bytes bytea, fields_bytes bytea[])
language sql stable strict security definer
set search_path = pg_catalog, pg_temp set enable_sort = off set jit = off as $$
    select {schema}.as_stream_id(e.handle, 2),
        array(select {schema}.as_text(part) from unnest({schema}.each_counted(e.data)) part),
        substr(e.handle, 2), {schema}.each_counted(e.data)
    from {schema}.stored_elements e
    where e.handle < decode('02', 'hex') and e.value_id = (
        select k.value_id from {schema}.live_keys k
        where k.db = $3 and k.handle = {schema}.handle($1) and k.kind = 'stream'
    )
    order by e.handle desc limit max_count
$$;
revoke execute on function {schema}.last_stream_entries from public;
