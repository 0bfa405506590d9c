"""Who is asking. Replace this file with your own sign-in: ilmek needs only `authenticate`."""

import hmac

from fastapi import HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from ilmek import Actor

PEOPLE = [
    Actor("support-1"),
    Actor("approver-1", groups=["finance"]),
    Actor("approver-2", groups=["finance"]),
    Actor("operator", operator=True),
]


class SignIn:
    """Each person has a link with a code that nobody else can make, and is then known by a cookie."""

    def __init__(self, secret: str) -> None:
        self.codes = {
            person.id: hmac.new(secret.encode(), person.id.encode(), "sha256").hexdigest() for person in PEOPLE
        }

    def _holder(self, code: str) -> Actor | None:
        return next((each for each in PEOPLE if hmac.compare_digest(code.encode(), self.codes[each.id].encode())), None)

    async def follow_link(self, code: str) -> Response:
        if self._holder(code) is None:
            raise HTTPException(401, "This link is out of date. Use one that the server printed at its last start.")
        response = RedirectResponse("../refunds/", 303)
        response.set_cookie("refunds", code, httponly=True, samesite="lax")
        return response

    async def authenticate(self, request: Request) -> Actor | None:
        return self._holder(request.cookies.get("refunds", ""))
