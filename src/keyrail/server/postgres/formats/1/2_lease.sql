-- lease.py explains the protocol. A gateway of any later release calls these before it migrates,
-- so their signatures do not change.

-- Let this transaction write, and have its commit wait for the disk whatever the role's default.
create function {schema}.begin_writing() returns void language plpgsql as $$
declare
    ignored text := set_config('keyrail.writing', 'on', true);
begin
    if current_setting('synchronous_commit') = 'off' then
        ignored := set_config('synchronous_commit', 'on', true);
    end if;
end $$;

-- No commit of these epochs succeeds afterwards. One that is under way is ended or waited for.
create function {schema}.close_epochs(up_to bigint) returns void language plpgsql as $$
begin
    begin
        perform pg_terminate_backend(a.pid)
        from {schema}.epochs e join pg_stat_activity a on a.backend_xid = e.xmax
        where e.open and e.epoch <= up_to and starts_with(a.application_name, 'keyrail ');
    exception when insufficient_privilege then
        null;
    end;
    update {schema}.epochs set open = false where open and epoch <= up_to;
end $$;

-- Changes with every renewal. 0 while nobody holds the lease.
create function {schema}.lease_mark() returns bigint language sql stable as $$
    select case when epoch is null then 0 else extract(epoch from renewed_at) * 1000000 end::bigint
    from {schema}.lease
$$;

-- The new epoch, or null if the lease has changed. Epochs follow the clock, so that none is used
-- twice even after the database has been taken back to an earlier state.
create function {schema}.take_lease(mark bigint) returns bigint
language plpgsql set lock_timeout = '1s' as $$
declare
    opened bigint;
begin
    perform {schema}.begin_writing();
    perform from {schema}.lease for update;
    if {schema}.lease_mark() <> mark then
        return null;
    end if;
    select greatest(max(epoch) + 1, extract(epoch from clock_timestamp()) * 1000)
    into opened from {schema}.epochs;
    perform {schema}.close_epochs(opened);
    delete from {schema}.epochs
    where epoch in (select epoch from {schema}.epochs order by epoch desc offset 100);
    insert into {schema}.epochs values (opened, 0, true);
    update {schema}.lease set epoch = opened, renewed_at = clock_timestamp();
    return opened;
end $$;

-- Null if the epoch is over. Otherwise, whether the server is working on a statement of `worker`.
create function {schema}.renew_lease(mine bigint, worker text) returns boolean
language plpgsql as $$
begin
    perform {schema}.begin_writing();
    update {schema}.lease set renewed_at = clock_timestamp()
    where epoch = mine
        and (select open from {schema}.epochs where epoch = mine order by sequence desc limit 1);
    if not found then
        return null;
    end if;
    return exists (
        select from pg_stat_activity
        where application_name = worker and state = 'active'
            and coalesce(wait_event_type, '') not in ('Client', 'Lock')
    );
end $$;

-- End an epoch, free the lease if it is that epoch's, and return its last commit's number. The
-- answer is durable: this transaction writes, so it waits for all that was logged before it.
create function {schema}.resign(mine bigint) returns bigint
language plpgsql set lock_timeout = '1s' as $$
begin
    perform {schema}.begin_writing();
    update {schema}.lease set epoch = nullif(epoch, mine);
    perform {schema}.close_epochs(mine);
    return (select sequence from {schema}.epochs where epoch = mine);
end $$;
