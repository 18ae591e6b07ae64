"""The baseline for `keyrail copy`: `python dump_restore_script.py SOURCE_URL TARGET_URL`."""

import sys

import redis

BATCH_KEYS = 1000


def copy_keys(source: redis.Redis, target: redis.Redis) -> None:
    cursor = None
    while cursor != 0:
        cursor, keys = source.scan(cursor or 0, count=BATCH_KEYS)
        reads, writes = source.pipeline(transaction=False), target.pipeline(transaction=False)
        for key in keys:
            reads.dump(key).pttl(key)
        replies = reads.execute()
        for key, payload, ttl_ms in zip(keys, replies[::2], replies[1::2], strict=True):
            if payload is not None:
                writes.restore(key, max(ttl_ms, 0), payload)
        writes.execute()


if __name__ == "__main__":
    copy_keys(*map(redis.Redis.from_url, sys.argv[1:]))
