"""Sync views. They store each call and tell Celery, so no node runs in the web process."""

import json
from collections.abc import Callable
from functools import wraps

from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from examples.expenses.tasks import advance
from examples.expenses.workflow import checkpointer, expenses
from ilmek import Actor, InvalidUpdateError, LimitError, ResumeError, Run, resume_keyed, run, run_sync

_STATUSES = {"forbidden": 403, "unknown": 404, "invalid": 422}


def with_actor(view: Callable[..., JsonResponse]) -> Callable[..., JsonResponse]:
    @wraps(view)
    def wrapped(request: HttpRequest, **arguments: str) -> JsonResponse:
        if not request.user.is_authenticated:
            return JsonResponse({"error": "sign in first"}, status=401)
        # Django allows no colon in a username, so nobody can take the name of a group.
        actor = Actor(request.user.get_username(), [f"group:{group.name}" for group in request.user.groups.all()])
        try:
            return view(request, actor, **arguments)
        except ResumeError as error:
            return JsonResponse({"error": error.reason}, status=_STATUSES.get(error.reason, 409))
        except (json.JSONDecodeError, UnicodeDecodeError, InvalidUpdateError, LimitError) as error:
            return JsonResponse({"error": str(error)}, status=422)

    return wrapped


def hand_off(call: Run) -> JsonResponse:
    result = run_sync(call.submit())
    advance.delay(result.thread_id)
    return JsonResponse({"id": result.thread_id}, status=202)


@require_POST
@with_actor
def claim(request: HttpRequest, actor: Actor) -> JsonResponse:
    """The body is the amount in cents."""
    key = request.headers.get("Idempotency-Key")
    expense, request_id = {"cents": json.loads(request.body)}, key and f"{actor.id}:{key}"
    return hand_off(run(expenses, expense, by=actor, request_id=request_id, checkpointer=checkpointer))


@require_GET
@with_actor
def inbox(request: HttpRequest, actor: Actor) -> JsonResponse:
    pauses = run_sync(checkpointer.pending(graph=expenses.name, actor=actor))
    return JsonResponse({"items": [{"token": pause.token, **pause.payload} for pause in pauses]})


@require_POST
@with_actor
def answer(request: HttpRequest, actor: Actor, token: str) -> JsonResponse:
    """The body is `true` or `false`."""
    if (pause := run_sync(checkpointer.find_pause(token))) is None:
        return JsonResponse({"error": "unknown"}, status=404)
    answers = {token: json.loads(request.body)}
    return hand_off(resume_keyed(expenses, answers, by=actor, thread_id=pause.thread_id, checkpointer=checkpointer))


urlpatterns = [path("expenses", claim), path("inbox", inbox), path("inbox/<token>", answer)]
