from rq import get_current_job


def square_number(number):
    return number * number


def sum_dependency_results():
    return sum(job.return_value() for job in get_current_job().fetch_dependencies())


def fail_first_two_attempts():
    job = get_current_job()
    attempt = job.connection.incr("attempts")
    if attempt < 3:
        raise ConnectionError("try again")
    return attempt


def raise_error():
    raise ValueError("no such order")
