"""Submit tasks to a worker of `celery_tasks`, and check their results."""

from celery import chord
from celery_tasks import add_numbers, app, fail_first_two_attempts, raise_error, sum_numbers

assert add_numbers.apply_async((1, 2), priority=6).get(timeout=60) == 3
assert chord([add_numbers.s(n, n) for n in range(30)], sum_numbers.s())().get(timeout=60) == 870
assert fail_first_two_attempts.delay().get(timeout=60) == 2
assert isinstance(raise_error.delay().get(timeout=60, propagate=False), ValueError)
assert app.control.ping(timeout=60, limit=1) == [{"one@test": {"ok": "pong"}}]
