"""The Celery application, whose workers run the nodes."""

import os

import django
from celery import Celery

from ilmek import Worker, run_sync

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "examples.expenses.settings")
django.setup()

from examples.expenses.workflow import checkpointer, expenses  # noqa: E402  models load only after the setup

app = Celery("expenses")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.beat_schedule = {"sweep": {"task": f"{__name__}.sweep", "schedule": 30}}
worker = Worker(expenses, checkpointer)


@app.task
def advance(thread_id: str) -> None:
    """Run the thread if it is due. A message that comes twice does nothing the second time."""
    run_sync(worker.advance(thread_id))


@app.task
def sweep() -> None:
    """Find what no message announces: deadlines, the threads of killed workers, and those whose message was lost."""
    page = run_sync(checkpointer.due(expenses.name))
    while page:
        for info in page:
            advance.delay(info.thread_id)
        page = run_sync(checkpointer.due(expenses.name, after=page[-1]))
