"""The Django and Celery example, with a real web server, prefork worker, Redis and PostgreSQL."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from tests.conftest import unavailable
from tests.support.databases import connect, query
from tests.support.postgres import free_port
from tests.support.processes import ROOT

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

CLAIMS, CHILDREN, POOL = 30, 2, 5
PREPARE = """
import json, django
django.setup()
from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.test import Client
call_command("migrate", verbosity=0)
call_command("makemigrations", "expenses", check=True, verbosity=0)
finance, sessions = Group.objects.create(name="finance"), {}
for name in ("clerk", "approver-1", "approver-2"):
    user, client = User.objects.create(username=name), Client()
    user.groups.set([] if name == "clerk" else [finance])
    client.force_login(user)
    sessions[name] = client.cookies["sessionid"].value
print(json.dumps(sessions))
"""
# As under an application that has used ilmek before it forks. Children are replaced often, so it forks again and again.
WORKER = f"""
from examples.expenses.tasks import app, checkpointer, run_sync
run_sync(checkpointer.pending())
app.worker_main(["worker", "--pool=prefork", "--concurrency={CHILDREN}", "--max-tasks-per-child=15"])
"""
# A shell starts a background job with Ctrl-C ignored, and its children inherit that.
DJANGO = """
import signal
from django.core.management import execute_from_command_line
signal.signal(signal.SIGINT, signal.default_int_handler)
execute_from_command_line()
"""


def eventually(condition):
    give_up = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.05)
    return value


@contextmanager
def started(*command, env=None):
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=sys.stderr, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_listening(process, port):
    assert process.poll() is None
    return any(each.laddr.port == port for each in psutil.Process(process.pid).net_connections())


def test_views_and_a_prefork_worker_pay_each_expense_once_and_leak_no_connection(postgres_url, tmp_path):
    if shutil.which("redis-server") is None:
        unavailable("Redis is missing: apt-get install redis-server, or brew install redis")
    redis_port, web_port = free_port(), free_port()
    env = os.environ | {
        "ILMEK_DATABASE_URL": postgres_url,
        "REDIS_URL": f"redis://127.0.0.1:{redis_port}",
        "DJANGO_SETTINGS_MODULE": "examples.expenses.settings",
        "SECRET_KEY": "test",
    }

    def python(code):
        return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env)

    def send(user, path, body=None, **headers):
        headers |= {"Cookie": f"sessionid={sessions.get(user)}; csrftoken={'a' * 32}", "X-CSRFToken": "a" * 32}
        return http.request("GET" if body is None else "POST", path, json=body, headers=headers)

    def inbox(user):
        return send(user, "/inbox").json()["items"]

    def connections(which="true"):
        own = "datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        return query(postgres_url, f"SELECT count(*) FROM pg_stat_activity WHERE {own} AND {which}")[0][0]

    def statuses():
        return dict(query(postgres_url, "SELECT status, count(*) FROM ilmek_threads GROUP BY status"))

    sessions = json.loads(python(PREPARE))
    with ExitStack() as stack:
        options = ["--bind", "127.0.0.1", "--port", str(redis_port), "--save", "", "--dir", tmp_path]
        redis = stack.enter_context(started("redis-server", *options))
        eventually(lambda: is_listening(redis, redis_port))
        serve = [sys.executable, "-c", DJANGO, "runserver", "--noreload", f"127.0.0.1:{web_port}"]
        web = stack.enter_context(started(*serve, env=env))
        worker = stack.enter_context(started(sys.executable, "-c", WORKER, env=env))
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{web_port}", timeout=60, trust_env=False))
        pool = stack.enter_context(ThreadPoolExecutor(4))
        eventually(lambda: is_listening(web, web_port))

        assert [send(user, "/expenses", -1).status_code for user in ("nobody", "clerk")] == [401, 422]
        amounts = [*range(1, CLAIMS + 1)] * 2
        claims = pool.map(lambda cents: send("clerk", "/expenses", cents, **{"Idempotency-Key": str(cents)}), amounts)
        assert len({reply.json()["id"] for reply in claims}) == CLAIMS
        eventually(lambda: statuses() == {"interrupted": CLAIMS})
        paths = [f"/inbox/{item['token']}" for item in inbox("approver-1")]
        assert (inbox("clerk"), send("clerk", paths[0], True).status_code) == ([], 403)
        assert [send("approver-1", path, "yes").status_code for path in (paths[0], "/inbox/abc")] == [422, 404]

        answers = [(user, path) for path in paths for user in ("approver-1", "approver-2")]
        codes = list(pool.map(lambda answer: send(*answer, True).status_code, answers))
        assert sorted(codes) == [202] * CLAIMS + [409] * CLAIMS
        eventually(lambda: statuses() == {"done": CLAIMS})
        assert query(postgres_url, "SELECT cents FROM expenses_payout ORDER BY 1") == [(n,) for n in amounts[:CLAIMS]]

        # A child is killed inside the step that pays, and a sweep finds its thread.
        send("approver-1", "/expenses", 500)
        [item] = eventually(lambda: inbox("approver-2"))
        assert inbox("approver-1") == []
        with connect(postgres_url) as blocker, blocker.transaction():
            blocker.execute("LOCK TABLE expenses_payout IN EXCLUSIVE MODE")
            send("approver-2", f"/inbox/{item['token']}", True)
            eventually(lambda: connections("wait_event_type = 'Lock'"))
            for child in psutil.Process(worker.pid).children():
                child.kill()
        query(postgres_url, "UPDATE ilmek_threads SET due_at = 0 WHERE status = 'running'")  # its lease lapses
        python("from examples.expenses.tasks import sweep; sweep.delay()")
        eventually(lambda: statuses() == {"done": CLAIMS + 1})
        paid = query(postgres_url, "SELECT claimant, approver FROM expenses_payout WHERE cents = 500")
        assert paid == [("approver-1", "approver-2")]

        eventually(lambda: connections("application_name = 'django'") == 0)
        # The web process has a pool. The worker's parent and children make one call at a time, and renew leases.
        eventually(lambda: connections() <= POOL + 1 + 2 * CHILDREN)
        worker.terminate()
        web.send_signal(signal.SIGINT)
        assert (worker.wait(60), web.wait(60)) == (0, 0)
        eventually(lambda: connections() == 0)
