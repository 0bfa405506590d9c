"""Serve the refund service on this machine."""

import argparse
import os
import secrets
import socket
from contextlib import suppress
from datetime import timedelta

import uvicorn

from .people import SignIn
from .service import create_service
from .workflow import Deps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--url",
    default=os.environ.get("ILMEK_DATABASE_URL", "sqlite:///refunds.db"),
    help="the database (default: $ILMEK_DATABASE_URL, else sqlite:///refunds.db)",
)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--hours", type=float, default=48, help="the time allowed for both approvals (default: 48)")
arguments = parser.parse_args()

sign_in = SignIn(os.environ.get("REFUNDS_SECRET") or secrets.token_urlsafe())
app = create_service(arguments.url, Deps(time_allowed=timedelta(hours=arguments.hours)), sign_in)
try:
    listener = socket.create_server(("127.0.0.1", arguments.port))
except OSError as error:
    parser.error(f"cannot listen on port {arguments.port}: {error.strerror}; pass another --port")
for name, code in sign_in.codes.items():
    print(f"{name:<12}http://127.0.0.1:{listener.getsockname()[1]}/sign-in/{code}", flush=True)
with suppress(KeyboardInterrupt):  # no access log, since a link's path holds its code
    uvicorn.Server(uvicorn.Config(app, access_log=False, timeout_graceful_shutdown=5)).run([listener])
