"""A chat page that streams, asks before it sends an email, stops, and survives a reload in the middle of a reply.

    pip install ".[web]"
    python -m examples.web_chat

The model is scripted, so it needs no key and no network. `run_agent` in the node gives a real one.
"""

import argparse

import uvicorn

from examples.web_chat.service import create_service
from ilmek_sql import SQLCheckpointer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--db", default="sqlite:///web_chat.db")
parser.add_argument("--port", type=int, default=8000)
args = parser.parse_args()
uvicorn.run(create_service(SQLCheckpointer(args.db)), port=args.port)
