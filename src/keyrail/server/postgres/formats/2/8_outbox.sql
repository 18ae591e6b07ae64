-- The transactional outbox. outbox/__init__.py explains the protocol.

-- What `enqueue` checks commands against. Each owner replaces the rows with those of its release.
create table {schema}.outbox_catalog (
    name text collate "C" primary key,
    arity integer not null,
    has_subcommands boolean not null,
    refusal text
);

-- `ordinal` counts a transaction's commands from 1.
create table {schema}.outbox_commands (
    transaction_id bigint,
    enqueued_at timestamptz not null,
    ordinal integer,
    db smallint not null,
    arguments bytea[] not null,
    primary key (transaction_id, ordinal)
) with (vacuum_truncate = false);

-- One row for each transaction, inserted as it commits. If `error` is set, its commands are
-- recorded as failed instead of run. outbox/attempts.py explains `attempt_count` and `last_error`.
create table {schema}.outbox_commits (
    commit_order bigint generated always as identity primary key,
    transaction_id bigint not null,
    command_count bigint not null,
    byte_count bigint not null,
    attempt_count bigint not null default 0,
    last_error text,
    error text
) with (vacuum_truncate = false);

create table {schema}.stored_outbox_failures (
    id bigint generated always as identity primary key,
    transaction_id bigint not null,
    enqueued_at timestamptz not null,
    failed_at timestamptz not null,
    ordinal integer not null,
    db smallint not null,
    error bytea not null,
    arguments bytea[] not null
);

-- The transaction-local setting that holds {command count, byte count}. Like the rows that it
-- counts, it is restored by a rollback to a savepoint.
create function {schema}.get_outbox_totals_setting() returns text language sql stable as $$
    select 'keyrail.outbox_totals_' || '{schema}.outbox_commands'::regclass::oid::text
$$;

-- Raise unless the owner would run the command. No message quotes an argument.
create function {schema}.check_outbox_command(arguments bytea[]) returns void
language plpgsql stable as $$
declare
    argument_count integer := cardinality(arguments);
    spec {schema}.outbox_catalog;
begin
    if array_ndims(arguments) is distinct from 1 then
        raise 'enqueue needs a command name, followed by its arguments'
            using errcode = 'invalid_parameter_value';
    elsif array_position(arguments, null) is not null then
        raise 'argument % of enqueue is null', array_position(arguments, null)
            using errcode = 'null_value_not_allowed';
    end if;
    arguments := arguments[:];  -- subscripts from 1
    select * into spec from {schema}.outbox_catalog
    where name = upper(encode(substr(arguments[1], 1, 64), 'escape') collate "C")
        and strpos(name, ' ') = 0;
    if spec.has_subcommands and argument_count > 1 then
        select * into spec from {schema}.outbox_catalog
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

create function {schema}.enqueue(variadic arguments bytea[]) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    totals_setting text := {schema}.get_outbox_totals_setting();
    totals bigint[] := coalesce(nullif(current_setting(totals_setting, true), ''), '{0,0}');
    db_text text := coalesce(nullif(trim(current_setting('keyrail.outbox_db', true)), ''), '0');
    argument bytea;
    ignored text;
begin
    perform {schema}.check_outbox_command(arguments);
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
    insert into {schema}.outbox_commands values (
        pg_current_xact_id()::text::bigint, clock_timestamp(), totals[1], db_text::smallint,
        arguments[:]
    );
    ignored := set_config('keyrail.writing', '', true);
end $$;

create function {schema}.enqueue(variadic arguments text[]) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform {schema}.enqueue(variadic array(
        select convert_to(argument, 'UTF8') from unnest(arguments) argument
    ));
end $$;

-- What `keyrail.outbox` calls, with the caller's own right to `enqueue`. The arrays have an element
-- for each argument. `expected_transaction_id` is the transaction in which the block began.
create function {schema}.enqueue_batch(
    expected_transaction_id text, command_indexes integer[], dbs integer[], arguments bytea[]
) returns void language plpgsql as $$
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
        perform {schema}.enqueue(variadic command.parts);
    end loop;
    ignored := set_config('keyrail.outbox_db', previous_db, true);
end $$;

-- PostgreSQL cannot prepare a transaction that has sent a notification.
create function {schema}.outbox_uses_notify() returns boolean language sql stable as $$
    select current_setting('max_prepared_transactions') = '0'
$$;

create function {schema}.get_outbox_channel() returns text language sql stable as $$
    select 'keyrail_outbox_' || '{schema}.outbox_commands'::regclass::oid::text
$$;

-- Runs as a transaction commits, while it still holds its locks. It reads no table, so it causes no
-- serialization failure.
create function {schema}.record_outbox_commit() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    totals bigint[] := coalesce(
        nullif(current_setting({schema}.get_outbox_totals_setting(), true), ''), '{1,0}'
    );
    ignored text := set_config('keyrail.writing', 'on', true);
begin
    insert into {schema}.outbox_commits (transaction_id, command_count, byte_count)
    values (new.transaction_id, totals[1], totals[2]);
    ignored := set_config('keyrail.writing', '', true);
    -- Transactions that notify commit one at a time, so only one of a concurrent set does.
    if {schema}.outbox_uses_notify()
        and pg_try_advisory_xact_lock(hashtextextended({schema}.get_outbox_channel(), 0))
    then
        perform pg_notify({schema}.get_outbox_channel(), '');
    end if;
    return null;
end $$;

create constraint trigger record_outbox_commit after insert on {schema}.outbox_commands
deferrable initially deferred for each row when (new.ordinal = 1)
execute function {schema}.record_outbox_commit();
alter table {schema}.outbox_commands enable always trigger record_outbox_commit;

revoke all on function
    {schema}.enqueue(bytea[]), {schema}.enqueue(text[]), {schema}.record_outbox_commit()
from public;

-- Within the half-open ranges of `commit_order`: the oldest transaction, and those after it until
-- either limit is reached. A failed transaction comes without arguments, which may be too large.
create function {schema}.read_outbox(
    max_commands bigint, max_bytes bigint, range_starts bigint[], range_ends bigint[]
) returns table (commit_order bigint, error text, db smallint, arguments bytea[])
language plpgsql stable
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
begin
    return query
    with oldest as (
        select t.commit_order, t.transaction_id, t.error,
            sum(t.command_count) over preceding_rows - t.command_count as preceding_commands,
            sum(t.byte_count) over preceding_rows - t.byte_count as preceding_bytes
        from unnest(range_starts, range_ends) r (range_start, range_end), lateral (
            select * from {schema}.outbox_commits o
            where o.commit_order >= r.range_start and o.commit_order < r.range_end
            order by o.commit_order limit max_commands
        ) t
        window preceding_rows as (order by t.commit_order)
    )
    select t.commit_order, t.error, c.db, case when t.error is null then c.arguments else '{}' end
    from oldest t, lateral (
        select * from {schema}.outbox_commands where transaction_id = t.transaction_id offset 0
    ) c
    where t.preceding_commands < max_commands and t.preceding_bytes < max_bytes
    order by t.commit_order, c.ordinal;
end $$;

-- Each element is either a failed command or, with the ordinal 0, the end of a transaction.
create function {schema}.put_outbox_results(
    commit_orders bigint[], ordinals bigint[], errors bytea[]
) returns void language plpgsql as $$
declare
    finished_orders bigint[] := array(
        select n.commit_order from unnest(commit_orders, ordinals) n (commit_order, ordinal)
        where n.ordinal = 0
    );
    transaction_ids bigint[];
begin
    if cardinality(finished_orders) < cardinality(commit_orders) then
        insert into {schema}.stored_outbox_failures
            (transaction_id, enqueued_at, failed_at, ordinal, db, error, arguments)
        select c.transaction_id, c.enqueued_at, now(), c.ordinal, c.db, n.error, c.arguments
        from unnest(commit_orders, ordinals, errors) n (commit_order, ordinal, error), lateral (
            select * from {schema}.outbox_commands
            where ordinal = n.ordinal and transaction_id = (
                select transaction_id from {schema}.outbox_commits
                where commit_order = n.commit_order
            ) offset 0
        ) c;
        delete from {schema}.stored_outbox_failures
        where id <= (select max(id) - 1000000 from {schema}.stored_outbox_failures);
    end if;
    with deleted as (
        delete from {schema}.outbox_commits where commit_order = any (finished_orders)
        returning transaction_id
    )
    select array(select transaction_id from deleted) into transaction_ids;
    if cardinality(transaction_ids) <> cardinality(finished_orders) then
        raise 'PostgreSQL is missing an outbox transaction that this gateway has read';
    end if;
    delete from {schema}.outbox_commands where transaction_id = any (transaction_ids);
end $$;

-- `new_count` is absolute, so that calls that timed out while waiting for a lock do not add up.
create function {schema}.put_outbox_attempts(target_order bigint, new_count bigint, new_error text)
returns void language plpgsql as $$
begin
    perform {schema}.begin_writing();
    update {schema}.outbox_commits set attempt_count = new_count, last_error = new_error
    where commit_order = target_order;
end $$;

-- Have the commands of a pending transaction recorded as failed, unless the owner has already read
-- them and goes on to commit them. Return whether the transaction was pending.
create function {schema}.fail_outbox_transaction(commit_order bigint, error text) returns boolean
language plpgsql strict as $$
declare
    was_pending boolean;
begin
    perform {schema}.begin_writing();
    update {schema}.outbox_commits t set error = fail_outbox_transaction.error
    where t.commit_order = fail_outbox_transaction.commit_order;
    was_pending := found;
    perform set_config('keyrail.writing', '', true);
    return was_pending;
end $$;

create view {schema}.outbox_pending as
select t.commit_order, transaction_id, c.ordinal, c.enqueued_at, c.db,
    array(select {schema}.as_text(argument) from unnest(c.arguments) argument) as command,
    c.arguments as command_bytes
from {schema}.outbox_commands c left join {schema}.outbox_commits t using (transaction_id);

create view {schema}.outbox_failures as
select id, transaction_id, ordinal, enqueued_at, failed_at, db,
    array(select {schema}.as_text(argument) from unnest(arguments) argument) as command,
    coalesce({schema}.as_text(error), encode(error, 'escape')) as error,
    arguments as command_bytes
from {schema}.stored_outbox_failures;

create function {schema}.delete_outbox_failure() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    was_deleted boolean;
begin
    perform set_config('keyrail.writing', 'on', true);
    delete from {schema}.stored_outbox_failures where id = old.id;
    was_deleted := found;
    perform set_config('keyrail.writing', '', true);
    return case when was_deleted then old end;
end $$;
revoke all on function {schema}.delete_outbox_failure() from public;

create trigger delete_outbox_failure instead of delete on {schema}.outbox_failures
for each row execute function {schema}.delete_outbox_failure();
create trigger refuse_write instead of insert or update on {schema}.outbox_failures
for each row execute function {schema}.refuse_write();
create trigger refuse_write instead of insert or update or delete on {schema}.outbox_pending
for each row execute function {schema}.refuse_write();

do $$
declare
    table_name text;
begin
    foreach table_name in array array[
        'outbox_catalog', 'outbox_commands', 'outbox_commits', 'stored_outbox_failures'
    ] loop
        execute format(
            'create trigger refuse_write before insert or update or delete or truncate '
            'on {schema}.%I when (current_setting(%L, true) is distinct from %L) '
            'execute function {schema}.refuse_write()', table_name, 'keyrail.writing', 'on'
        );
    end loop;
end $$;
