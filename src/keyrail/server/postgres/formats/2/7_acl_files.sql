-- The digest of each ACL file that an owner has loaded, with the latest epoch that used it.
create table {schema}.acl_files (
    digest text primary key,
    epoch bigint not null
);

create trigger refuse_write before insert or update or delete or truncate on {schema}.acl_files
when (current_setting('keyrail.writing', true) is distinct from 'on')
execute function {schema}.refuse_write();

-- Whether an owner has replaced the file with this digest. Null stands for no file at all, which
-- any file replaces.
create function {schema}.is_acl_file_outdated(file_digest text) returns boolean
language sql stable as $$
    select exists (
        select from {schema}.acl_files
        where file_digest is null
            or epoch > (select epoch from {schema}.acl_files where digest = file_digest)
    )
$$;

create function {schema}.record_acl_file(file_digest text, owned_epoch bigint) returns void
language plpgsql strict as $$
begin
    perform {schema}.begin_writing();
    insert into {schema}.acl_files as f values (file_digest, owned_epoch)
    on conflict (digest) do update set epoch = greatest(f.epoch, excluded.epoch);
end $$;
