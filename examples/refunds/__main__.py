"""Serve the refund inbox on this machine."""

import argparse
import os
from datetime import timedelta

import uvicorn

from .payments import Payments
from .service import create_app

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--url",
    default=os.environ.get("ILMEK_DATABASE_URL", "sqlite:///refunds.db"),
    help="the database (default: $ILMEK_DATABASE_URL, else sqlite:///refunds.db)",
)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--hours", type=float, default=48, help="the time allowed for both approvals (default: 48)")
arguments = parser.parse_args()

app = create_app(arguments.url, Payments(), timedelta(hours=arguments.hours))
uvicorn.run(app, host="127.0.0.1", port=arguments.port, timeout_graceful_shutdown=5)
