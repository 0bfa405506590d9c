"""Hands hints to the link of the event loop that they come from."""

from ilmek.storage.hints import HintRelay, Topic, WatchersByLoop
from ilmek_sql.client import Client


class SQLHintRelay(HintRelay):
    def __init__(self, client: Client) -> None:
        self._client = client

    def send(self, topic: Topic) -> None:
        if link := self._client.hint_link():
            link.send(topic)

    async def flush(self) -> None:
        if link := self._client.hint_link():
            await link.flush()

    async def settle(self) -> None:
        if link := self._client.hint_link():
            await link.settle()

    def listen(self, watchers: WatchersByLoop) -> None:
        self._client.watchers = watchers  # for a link that is made later, by the watcher's first read
        if link := self._client.hint_link():
            link.listen(watchers)
