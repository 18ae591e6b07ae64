-- The gateways' addresses, which SENTINEL reports. `epoch` is a gateway's latest as the owner.
create table {schema}.gateways (
    host text,
    port integer,
    epoch bigint not null,
    seen_at timestamptz not null,
    primary key (host, port)
) with (vacuum_truncate = false);

create trigger refuse_write before insert or update or delete or truncate on {schema}.gateways
when (current_setting('keyrail.writing', true) is distinct from 'on')
execute function {schema}.refuse_write();

-- Record that a gateway is running, at most once a second, and list the gateways as JSON.
-- `owned_epoch` is 0 for a standby.
create function {schema}.register_gateway(gateway_host text, gateway_port integer, owned_epoch bigint)
returns json language plpgsql as $$
begin
    if not exists (
        select from {schema}.gateways
        where (host, port) = (gateway_host, gateway_port) and epoch >= owned_epoch
            and seen_at between now() - interval '1 second' and now()
    ) then
        -- A lost row is written again, so the commit need not wait for a disk or a replica.
        perform set_config('keyrail.writing', 'on', true),
            set_config('synchronous_commit', 'off', true);
        insert into {schema}.gateways as g values (gateway_host, gateway_port, owned_epoch, now())
        on conflict (host, port) do update
        set epoch = greatest(g.epoch, excluded.epoch), seen_at = excluded.seen_at;
        delete from {schema}.gateways where ctid = any (array(
            select ctid from {schema}.gateways where seen_at < now() - interval '1 hour'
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
        from {schema}.gateways g, {schema}.lease l
    );
end $$;
