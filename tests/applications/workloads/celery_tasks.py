import os

from celery import Celery

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.task_acks_late = True


@app.task(name="add")
def add_numbers(left_operand, right_operand):
    return left_operand + right_operand


@app.task(name="total")
def sum_numbers(numbers):
    return sum(numbers)


@app.task(name="flaky", bind=True)
def fail_first_two_attempts(task):
    if task.request.retries < 2:
        raise task.retry(countdown=0.05)
    return task.request.retries


@app.task(name="fail")
def raise_error():
    raise ValueError("no such order")
