"""A checkout that pauses in one process and finishes in another.

    python checkout.py                            both halves, each in a process of its own
    python checkout.py start THREAD               create the order, pause, and exit
    python checkout.py answer THREAD TOKEN yes    give the answer, and charge

Threads are kept in ./checkout.db, or in the database that ILMEK_DATABASE_URL names.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import uuid
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel

from ilmek import END, START, Append, Context, IlmekError, Update, graph, resume_keyed, run
from ilmek_sql import SQLCheckpointer

DATABASE_URL = os.environ.get("ILMEK_DATABASE_URL") or "sqlite:///checkout.db"
ANSWERS = {"": True, "y": True, "yes": True, "n": False, "no": False}


class Checkout(BaseModel):
    cart: dict[str, Decimal]
    log: Annotated[list[str], Append] = []


class Order(BaseModel):
    id: str
    total: Decimal


def say(text: str) -> None:
    print(f"[process {os.getpid()}] {text}", flush=True)


async def create_order(cart: dict[str, Decimal]) -> Order:
    order = Order(id=uuid.uuid4().hex[:8], total=sum(cart.values(), Decimal()))
    say(f"EFFECT: created order {order.id}")
    return order


async def charge(order: Order) -> None:
    say(f"EFFECT: charged {order.total} for order {order.id}")


async def checkout(state: Checkout, ctx: Context) -> Update[Checkout]:
    say("the node starts from its first line")
    order = await ctx.step("create_order", create_order, state.cart)  # recorded, so the second process skips it
    say(f"the node has order {order.id}")
    if await ctx.interrupt({"question": f"Charge {order.total} for order {order.id}?"}, answer_type=bool):
        await ctx.step("charge", charge, order)
        return Update(Checkout, log=[f"settled order {order.id}"])
    return Update(Checkout, log=[f"left order {order.id} unpaid"])


shop = graph("checkout", Checkout).node("checkout", checkout).edge(START, "checkout").edge("checkout", END).compile()


async def start(thread_id: str) -> None:
    async with SQLCheckpointer(DATABASE_URL) as checkpointer:
        cart = {"kettle": Decimal("34.50"), "tea": Decimal("7.40")}
        result = await run(shop, {"cart": cart}, thread_id=thread_id, checkpointer=checkpointer)
    say(f"{result.status}, with token {result.pending[0].token}; this process ends")


async def answer(thread_id: str, token: str, approved: bool) -> None:
    async with SQLCheckpointer(DATABASE_URL) as checkpointer:
        result = await resume_keyed(shop, {token: approved}, thread_id=thread_id, checkpointer=checkpointer)
    say(f"{result.status}: {result.state.log[-1]}")


def ask(question: str) -> bool:
    if not sys.stdin.isatty():
        print(f"{question} yes (no terminal, so the demo answers)", flush=True)
        return True
    while (reply := input(f"{question} [Y/n] ").strip().lower()) not in ANSWERS:
        print("Please type y or n.")
    return ANSWERS[reply]


def in_a_new_process(*arguments: str) -> None:
    if code := subprocess.run([sys.executable, __file__, *arguments]).returncode:
        sys.exit(code)


def demo() -> None:
    """Plays the approver, who runs no node and sees only what the database holds."""
    thread_id = f"checkout-{uuid.uuid4().hex[:8]}"
    in_a_new_process("start", thread_id)
    with asyncio.Runner() as runner:
        checkpointer = SQLCheckpointer(DATABASE_URL)
        try:
            [pause] = runner.run(checkpointer.pending(thread_id=thread_id))
            print("\nThat process is gone. The thread waits in the database.", flush=True)
            try:
                approved = ask(pause.payload["question"])
            except (EOFError, KeyboardInterrupt):
                sys.exit(f"\nIt keeps waiting: {sys.executable} {sys.argv[0]} answer {thread_id} {pause.token} yes")
            print(flush=True)
            in_a_new_process("answer", thread_id, pause.token, "yes" if approved else "no")
            journal = runner.run(checkpointer.journal(thread_id))
        finally:
            runner.run(checkpointer.aclose())
    print("\nThe node ran twice. Its journal shows what was done:")
    for entry in journal:
        print(f"  {entry.key:<16}{entry.kind:<8}{entry.value}")
    print(f"Orders created: {sum(entry.key.startswith('create_order#') for entry in journal)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("start").add_argument("thread")
    answering = commands.add_parser("answer")
    answering.add_argument("thread")
    answering.add_argument("token")
    answering.add_argument("reply", choices=["yes", "no"])
    arguments = parser.parse_args()
    try:
        if arguments.command == "start":
            asyncio.run(start(arguments.thread))
        elif arguments.command == "answer":
            asyncio.run(answer(arguments.thread, arguments.token, ANSWERS[arguments.reply]))
        else:
            demo()
    except IlmekError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
