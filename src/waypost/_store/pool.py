"""A few connections to PostgreSQL, opened when they are needed."""

import os
import threading
from collections.abc import Callable

from waypost._store.database import Busy
from waypost._store.wire import Link


class Pool:
    def __init__(self, connect: Callable[[], Link], size: int) -> None:
        self._connect = connect
        self._size = size
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._idle: list[Link] = []
        self._places = threading.Lock() if self._size == 1 else threading.Semaphore(self._size)
        self._closed = False

    def take(self, *, wait: bool = True) -> Link:
        """Without `wait`, raises Busy unless one is open and free."""
        if self._pid != os.getpid():  # those are the parent's, and closing them here would close them there
            _INHERITED.extend(self._idle)
            self._reset()
        if not self._places.acquire(wait):
            raise Busy
        try:
            try:
                return self._idle.pop()
            except IndexError:
                if not wait:
                    raise Busy from None
            return self._connect()
        except BaseException:
            self._places.release()
            raise

    def give_back(self, link: Link) -> None:
        try:
            link.roll_back()
            if self._closed:
                link.close()
            elif not link.connection.closed:
                self._idle.append(link)
        finally:
            self._places.release()

    def drop_idle(self) -> None:
        idle, self._idle = self._idle, []
        for link in idle if self._pid == os.getpid() else ():
            link.close()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()


_INHERITED: list[Link] = []
