import os
from pathlib import Path

from celery import Celery

app = Celery(broker=os.environ["REDIS_URL"])
app.conf.broker_transport_options = {"master_name": "keyrail", "socket_timeout": 2}


@app.task(name="create_file")
def create_file(path):
    Path(path).touch()
