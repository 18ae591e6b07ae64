-- Expiry for when no gateway runs. A live gateway does its own, and these then change nothing.

-- Delete up to `most` expired keys, or only the one given, and count them.
create function {schema}.reap(most integer, within integer = null, only_handle bytea = null)
returns integer language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    reaped integer;
begin
    perform from {schema}.lease
    where epoch is null or renewed_at < clock_timestamp() - interval '3 seconds'
    for update skip locked;
    if not found then
        return 0;
    end if;
    perform {schema}.begin_writing();
    -- An owner that was only paused must find, when it wakes, that its memory is out of date.
    update {schema}.epochs set open = false where open;
    with gone as (
        delete from {schema}.stored_keys where ctid = any (array(
            select ctid from {schema}.stored_keys
            where expires_ms < {schema}.now_ms()
                and (only_handle is null or (space = within and handle = only_handle))
            order by expires_ms limit most
        )) returning value_id
    ), elements as (
        delete from {schema}.stored_elements where value_id = any (array(select value_id from gone))
    )
    select count(*) into reaped from gone;
    perform set_config('keyrail.writing', '', true);
    return reaped;
end $$;

-- Whether the key exists and has not expired. If it has, it is deleted.
create function {schema}.ensure_alive(key bytea, db integer = 0) returns boolean
language plpgsql strict as $$
declare
    wanted bytea := {schema}.handle(key);
begin
    perform {schema}.reap(1, k.space, wanted)
    from {schema}.stored_keys k join {schema}.databases d using (space)
    where d.db = ensure_alive.db and k.handle = wanted and k.expires_ms < {schema}.now_ms();
    return exists (select from {schema}.keys k where k.db = ensure_alive.db and k.handle = wanted);
end $$;

create function {schema}.ensure_alive(key text, db integer = 0) returns boolean
language sql strict as $$
    select {schema}.ensure_alive(convert_to(key, 'UTF8'), db)
$$;

create function {schema}.positive_setting(name text, otherwise integer) returns integer
language plpgsql stable as $$
declare
    given text := coalesce(nullif(trim(current_setting(name, true)), ''), otherwise::text);
begin
    if given !~ '^[1-9][0-9]{0,8}$' then
        raise '% must be a whole number from 1 to 999999999', name
            using errcode = 'invalid_parameter_value';
    end if;
    return given::integer;
end $$;

create procedure {schema}.delete_expired_keys() language plpgsql as $$
declare
    batch integer := {schema}.positive_setting('keyrail.ttl_delete_batch_size', 1000);
begin
    for round in 1..{schema}.positive_setting('keyrail.ttl_delete_max_rounds', 10) loop
        exit when {schema}.reap(batch) < batch;
    end loop;
end $$;
