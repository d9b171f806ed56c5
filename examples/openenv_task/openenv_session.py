"""A session on any OpenEnv server, without the `openenv` package. It speaks the WebSocket protocol of OpenEnv 0.10."""

import asyncio
import queue
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import aiohttp


class Session:
    """One connection, for which the server keeps one environment until the connection closes.

    A thread reads the connection all the time. The server pings its clients and drops those that do not answer, and an
    episode may wait for minutes for the model's next turn.
    """

    def __init__(self, url: str) -> None:
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()  # None follows the last reply
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._run(self._connect(url))

    def request(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """Send a "reset" with its options, or a "step" with an action. Return `observation`, `reward` and `done`."""
        with suppress(ConnectionError):  # a server that has hung up, such as a full one, may have said why
            self._run(self._socket.send_json({"type": kind, "data": data}))
        reply = self._replies.get()
        if reply is None:
            self._replies.put(None)  # for the next request
            raise ConnectionError("The OpenEnv server has closed the session.")
        if reply["type"] == "error":
            raise RuntimeError(f"The OpenEnv server refused the {kind}: {reply['data']}")
        return reply["data"]

    def close(self) -> None:
        self._run(self._disconnect())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _connect(self, url: str) -> None:
        self._http = aiohttp.ClientSession()
        try:
            self._socket = await self._http.ws_connect(f"{url.rstrip('/')}/ws")
        except aiohttp.ClientError as error:
            await self._http.close()
            raise ConnectionError(f"No OpenEnv server answers at {url}. Start it, or correct the address.") from error
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            async for message in self._socket:  # aiohttp answers pings while this waits
                self._replies.put(message.json())
        finally:
            self._replies.put(None)

    async def _disconnect(self) -> None:
        with suppress(ConnectionError):
            await self._socket.send_json({"type": "close"})
        await self._reader  # the server hangs up once it has freed the session for another episode
        await self._http.close()
