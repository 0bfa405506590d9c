"""The superstep loop, for the root graph and for subgraphs alike. Its owner says how a superstep is committed."""

from collections.abc import Awaitable, Callable

from ilmek.errors import RecursionLimitError
from ilmek.runtime.engine.superstep import Folded, Superstep
from ilmek.runtime.node.subgraph_runs import CutShort, RunSubgraph
from ilmek.runtime.scope.scopes import GraphScope, Halt, SuperstepScope
from ilmek.runtime.thread.head import Head


class SuperstepLoop:
    """`commit` must move `head` on to the folded superstep."""

    halt: Halt  # after `run`: the waits of the unfinished superstep, also when it failed

    def __init__(
        self, scope: GraphScope, head: Head, commit: Callable[[Folded], Awaitable[None]], run_subgraph: RunSubgraph
    ) -> None:
        self._scope = scope
        self._head = head
        self._commit = commit
        self._run_subgraph = run_subgraph
        self._remaining = scope.run.options.recursion_limit
        self._signals_taken = 0
        self.failed_node: str | None = None

    async def run(self) -> None:
        """Go on until no task is left, or all that are left wait. It may be called again after that."""
        head = self._head
        self.halt = Halt()
        while head.tasks:
            if not self._remaining and not self._scope.run.stop.is_asked:
                raise self._out_of_supersteps()
            superstep = Superstep(
                SuperstepScope(self._scope, head.checkpoint.superstep, max(self._remaining - 1, 0), head),
                head,
                self._run_subgraph,
            )
            self.halt = superstep.halt
            try:
                folded = await superstep.run()
            finally:
                self.failed_node = superstep.failed_node
            if folded is None:
                return
            if superstep.is_cut_short:
                if emitter := self._scope.run.emitter:
                    emitter.emit("state", self._scope.ns, state=folded[0].view())
                raise CutShort
            self._remaining -= 1
            if (mail := self._scope.run.draft.mail) is not None and mail.taken != self._signals_taken:
                # It might as well have come after this run had ended, so a backlog is no runaway loop.
                self._signals_taken, self._remaining = mail.taken, self._scope.run.options.recursion_limit
            await self._commit(folded)

    def _out_of_supersteps(self) -> RecursionLimitError:
        head, options = self._head, self._scope.run.options
        return RecursionLimitError(
            f'graph "{head.graph.name}" used its recursion_limit of {options.recursion_limit:,} supersteps on '
            f'thread "{options.thread_id}", with "{head.tasks[0].node}" next; '
            "end the loop, or call recover with a higher recursion_limit"
        )
