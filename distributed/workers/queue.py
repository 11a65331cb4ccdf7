"""The actor through which the driver hands out work and hears back.

It holds only bytes, so that its process never imports torch.
"""

import asyncio
from contextlib import suppress


class WorkQueue:
    """Holds a training group's current task, and the workers' messages to the driver.

    As an asyncio actor it runs on one thread, so its counters need no lock.
    """

    def __init__(self) -> None:
        self._changed = asyncio.Condition()
        self._number, self._work = 0, b""
        self._claimed = 0
        self._messages: list[bytes] = []
        self._halted = asyncio.Event()

    async def post(self, work: bytes) -> None:
        """Give the training group its next piece of work. Empty bytes end the group."""
        async with self._changed:
            self._number, self._work, self._claimed = self._number + 1, work, 0
            self._changed.notify_all()

    async def work_after(self, number: int) -> tuple[int, bytes]:
        """Wait for work that is newer than `number`, and return its number and its bytes."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._number > number)
            return self._number, self._work

    async def halt(self) -> None:
        """Ask the group to save its work and stop."""
        self._halted.set()

    async def halted(self) -> None:
        """Wait until `halt` has been called."""
        await self._halted.wait()

    async def claim(self) -> int:
        """Return the index of the next item that no rank has taken. It may lie past the end."""
        self._claimed += 1
        return self._claimed - 1

    async def send(self, message: bytes) -> None:
        """Leave a message for the driver."""
        async with self._changed:
            self._messages.append(message)
            self._changed.notify_all()

    async def collect(self, seconds: float) -> list[bytes]:
        """The messages since the last call, waiting up to `seconds` for the first."""
        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait_for(lambda: bool(self._messages))
            messages, self._messages = self._messages, []
            return messages
