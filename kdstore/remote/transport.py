"""Rounds of concurrent requests. Failures are tried again, and then named in our own words.

A library's exception may quote a signed URL or a header, so neither it nor its text is passed on.
"""

import asyncio
import logging
import math
import os
import random
from collections.abc import Sequence

from kdstore.errors import AccessError, KDStoreError, MissingFileError, StorageError
from kdstore.remote.address import Address
from kdstore.remote.protocols import CONNECTIONS, BadStatus, ByteRange, RangesIgnored, Reply, ShortRead, getter_for

ATTEMPTS = 4
FIRST_PAUSE = 0.2  # seconds at most before the second attempt. Each later pause is three times the last
_BUSY = (408, 429)
_log = logging.getLogger("kdstore.remote")


class Transport:
    """`timeout` is the seconds that one attempt at a request may take."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._get, self._process = getter_for(address), os.getpid()

    def fetch(self, spans: Sequence[ByteRange]) -> list[Reply]:
        """Make one round of requests."""
        from fsspec.asyn import get_loop

        if self._process != os.getpid():  # connections don't survive a fork
            self._get, self._process = getter_for(self._address), os.getpid()
        future = asyncio.run_coroutine_threadsafe(self._round(spans), get_loop())
        try:
            replies = future.result()
        finally:
            future.cancel()  # after Ctrl-C
        counts = {"requests": len(spans), "bytes": sum(len(reply.data) for reply in replies)}
        _log.debug(f"{self._address.name}: {counts['bytes']:,} bytes in {len(spans):,} requests", extra=counts)
        return replies

    async def _round(self, spans: Sequence[ByteRange]) -> list[Reply]:
        replies, waiting = [Reply(b"")] * len(spans), enumerate(spans)

        async def work() -> None:
            for number, span in waiting:
                replies[number] = await self._request(span)

        workers = [asyncio.ensure_future(work()) for _ in range(min(CONNECTIONS, len(spans)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return replies

    async def _request(self, span: ByteRange) -> Reply:
        for attempt in range(ATTEMPTS):
            if attempt:
                await asyncio.sleep(FIRST_PAUSE * 3 ** (attempt - 1) * random.uniform(0.5, 1))
            try:
                return await asyncio.wait_for(self._get(span), None if math.isinf(self._timeout) else self._timeout)
            except Exception as error:
                refusal, cause = self._refusal(error), self._cause(error)
            if refusal:
                raise refusal
        raise StorageError(f"could not read {self._address.name} in {ATTEMPTS} attempts: {cause}")

    def _refusal(self, error: Exception) -> KDStoreError | None:
        """Return what to raise for a failure that another attempt wouldn't mend."""
        start = f"could not read {self._address.name}"
        status = error.status if isinstance(error, BadStatus) else 0
        advice = (
            "; a pickle holds no credentials or query string, so this process needs its own, "
            "in its environment or in fsspec's configuration"
        ) * self._address.has_lost_secrets
        if isinstance(error, RangesIgnored):
            return StorageError(
                f"{start}: the server ignores Range requests, and sends the whole file; "
                "download it, or serve it with a server that honours them"
            )
        if isinstance(error, FileNotFoundError) or status in (404, 410):
            return MissingFileError(f"{start}: there is no such object{advice}")
        if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
            return AccessError(
                f"{start}: access was refused ({self._cause(error)}){advice or '; check the credentials'}"
            )
        if isinstance(error, TypeError | ValueError | IsADirectoryError) or (0 < status < 500 and status not in _BUSY):
            return StorageError(f"{start}: {self._cause(error)}{advice or '; check the URL and the storage options'}")
        return None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, BadStatus):
            return f"the server answered with the status {error.status}"
        if isinstance(error, TimeoutError):
            return f"the request timed out (the timeout is {self._timeout:g} s)"
        if isinstance(error, ShortRead) or any(word in type(error).__name__ for word in ("Payload", "Incomplete")):
            return "the reply was cut short"
        return f"the request failed with {type(error).__name__}"
