-- What people read. values/ describes how each type is laid out in elements.

-- Null unless the bytes are UTF-8 that this database can hold as text.
create function {schema}.as_text(bytes bytea) returns text language plpgsql stable strict as $$
begin
    return convert_from(bytes, 'UTF8');
exception when character_not_in_repertoire or untranslatable_character then
    return null;
end $$;

create function {schema}.as_time(ms double precision) returns timestamptz
language sql immutable parallel safe as $$
    select case when ms >= 9e15 then 'infinity' else to_timestamp(ms / 1000) end
$$;

-- `size` big-endian bytes from position `start`.
create function {schema}.as_number(bytes bytea, start integer, size integer) returns numeric
language sql immutable parallel safe as $$
    select trunc(sum(get_byte(bytes, start + n - 1) * 256::numeric ^ (size - n - 1)))
    from generate_series(0, size - 1) n
$$;

create function {schema}.as_stream_id(bytes bytea, start integer) returns text
language sql immutable parallel safe as $$
    select {schema}.as_number(bytes, start, 8)::text || '-'
        || {schema}.as_number(bytes, start + 8, 8)::text
$$;

-- The string at position `start` that follows its length in 4 bytes.
create function {schema}.counted(bytes bytea, start integer) returns bytea
language sql immutable parallel safe as $$
    select substr(bytes, start + 4, {schema}.as_number(bytes, start, 4)::integer)
$$;

create function {schema}.each_counted(bytes bytea) returns bytea[]
language plpgsql immutable parallel safe as $$
declare
    parts bytea[] := '{}';
    start integer := 1;
begin
    while start <= length(bytes) loop
        parts := array_append(parts, {schema}.counted(bytes, start));
        start := start + 4 + length(parts[cardinality(parts)]);
    end loop;
    return parts;
end $$;

create function {schema}.now_ms() returns bigint language sql stable parallel safe as $$
    select floor(extract(epoch from statement_timestamp()) * 1000)::bigint
$$;

create view {schema}.live_keys as
select d.db, {schema}.as_text(coalesce(k.long_key, k.handle)) as key,
    coalesce(k.long_key, k.handle) as key_bytes, {schema}.as_time(k.expires_ms) as expires_at,
    k.handle, k.type, k.kind, k.value, k.value_id
from {schema}.stored_keys k join {schema}.databases d using (space)
where (k.expires_ms is null or k.expires_ms >= {schema}.now_ms())
    and (k.element_expires_ms is null or exists (
        select from {schema}.stored_elements e
        where e.value_id = k.value_id and (e.number is null or e.number >= {schema}.now_ms())
    ));

create view {schema}.live_elements as
select k.db, k.key, k.key_bytes, k.expires_at, k.handle, k.kind,
    coalesce(e.long_id, e.handle) as id, e.data, e.number
from {schema}.live_keys k join {schema}.stored_elements e using (value_id);

create view {schema}.keys as
select db, key, type, expires_at, key_bytes, handle from {schema}.live_keys;

create view {schema}.strings as
select db, key, {schema}.as_text(whole) as value, expires_at, key_bytes, whole as value_bytes, handle
from {schema}.live_keys k, lateral (
    select case when k.kind is null then k.value else (
        select coalesce(string_agg(e.data, '' order by e.handle), '')
        from {schema}.stored_elements e where e.value_id = k.value_id
    ) end
) chunks (whole)
where type = 'string';

create view {schema}.hashes as
select db, key, {schema}.as_text(id) as field, {schema}.as_text(data) as value, expires_at,
    {schema}.as_time(number) as field_expires_at,
    key_bytes, id as field_bytes, data as value_bytes, handle
from {schema}.live_elements
where kind = 'hash' and (number is null or number >= {schema}.now_ms());

create view {schema}.lists as
select db, key, row_number() over (partition by db, handle, key order by id) - 1 as index,
    {schema}.as_text(data) as value, expires_at, key_bytes, data as value_bytes, handle
from {schema}.live_elements where kind = 'list';

create view {schema}.sets as
select db, key, {schema}.as_text(id) as member, expires_at, key_bytes, id as member_bytes, handle
from {schema}.live_elements where kind = 'set';

create view {schema}.sorted_sets as
select db, key, {schema}.as_text(id) as member, number as score, expires_at,
    key_bytes, id as member_bytes, handle
from {schema}.live_elements where kind = 'zset';

create view {schema}.streams as
select db, key, {schema}.as_stream_id(id, 2) as id,
    array(select {schema}.as_text(part) from unnest({schema}.each_counted(data)) part) as fields,
    expires_at, key_bytes, substr(id, 2) as id_bytes, {schema}.each_counted(data) as fields_bytes,
    handle
from {schema}.live_elements where kind = 'stream' and substr(id, 1, 1) = decode('01', 'hex');

create view {schema}.stream_groups as
select db, key, {schema}.as_text(substr(id, 2)) as group_name,
    {schema}.as_stream_id(data, 1) as last_delivered_id, expires_at,
    key_bytes, substr(id, 2) as group_name_bytes, handle
from {schema}.live_elements where kind = 'stream' and substr(id, 1, 1) = decode('02', 'hex');

create view {schema}.stream_pending as
select db, key, {schema}.as_text({schema}.counted(id, 2)) as group_name,
    {schema}.as_stream_id(id, length(id) - 15) as id,
    {schema}.as_text(substr(data, 9)) as consumer,
    {schema}.as_number(data, 1, 8)::bigint as deliveries, {schema}.as_time(number) as delivered_at,
    expires_at, key_bytes, {schema}.counted(id, 2) as group_name_bytes,
    substr(data, 9) as consumer_bytes, handle
from {schema}.live_elements where kind = 'stream' and substr(id, 1, 1) = decode('04', 'hex');

-- A short document is its own header. A long one's header lists the ids of its pieces.
create view {schema}.json_documents as
select db, key, {schema}.as_text(whole)::json as value, expires_at, key_bytes, whole as value_bytes,
    handle
from {schema}.live_keys k, lateral (
    select coalesce(string_agg(e.data, '' order by start), k.value)
    from generate_series(1, length(k.value), 4) start
    join {schema}.stored_elements e
        on e.value_id = k.value_id and e.handle = substr(k.value, start, 4)
) pieces (whole)
where kind = 'json';

create view {schema}.functions as
select {schema}.as_text(name) as library, {schema}.as_text(source) as source, source as source_bytes
from {schema}.stored_libraries;
