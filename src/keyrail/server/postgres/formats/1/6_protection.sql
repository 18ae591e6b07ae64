create function {schema}.refuse_write() returns trigger language plpgsql as $$
begin
    raise '%.% is written only by keyrail', tg_table_schema, tg_table_name using
        errcode = 'object_not_in_prerequisite_state',
        detail = 'The gateway holds this data in memory. It would not see a change made here, '
            'and would go on serving and storing its own version.',
        hint = 'Send the change to the gateway as a Redis command.';
end $$;

do $$
declare
    name text;
begin
    foreach name in array array[
        'format', 'lease', 'epochs', 'databases', 'stored_keys', 'stored_elements',
        'stored_libraries'
    ] loop
        execute format(
            'create trigger refuse_write before insert or update or delete or truncate '
            'on {schema}.%I when (current_setting(%L, true) is distinct from %L) '
            'execute function {schema}.refuse_write()', name, 'keyrail.writing', 'on'
        );
    end loop;
    foreach name in array array[
        'live_keys', 'live_elements', 'keys', 'strings', 'hashes', 'lists', 'sets', 'sorted_sets',
        'streams', 'stream_groups', 'stream_pending', 'json_documents', 'functions'
    ] loop
        execute format(
            'create trigger refuse_write instead of insert or update or delete on {schema}.%I '
            'for each row execute function {schema}.refuse_write()', name
        );
    end loop;
end $$;
