"""Fetching one file over HTTP: verified, atomic, retried and resumed.

`urllib3.Retry` says what is tried again, how often and after how long. It is asked in a loop here
and not mounted on the session, where it would see no fault after the headers, and would sleep in
one thread alone and beyond the reach of Ctrl-C.
"""

import base64
import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import requests
from urllib3 import Retry
from urllib3.exceptions import HTTPError, InvalidHeader, ProtocolError

from oidet.files import partial

log = logging.getLogger(__name__)

PIECE = 1 << 16
OVERLAP = 64
"""Bytes that are fetched again on resuming, to see that the pieces fit."""
SLOWEST = 1000
"""Bytes a second. A slower transfer is dropped, and does not count as progress."""
LONGEST_PAUSE = 300
"""Seconds that one `Retry-After` can ask for."""

A = TypeVar("A")
B = TypeVar("B")
Progress = Callable[[int, int | None], None]


class FetchError(OSError):
    """Another try may succeed."""


class Refused(FetchError):
    """The server will answer the same again."""


class Spoilt(FetchError):
    """What has arrived is wrong, so another try has to start from nothing."""


class Stated(NamedTuple):
    """What a server says of the whole file. It may leave out any of these."""

    size: int | None = None
    version: str | None = None
    md5: str | None = None


class Draft:
    """The start of a file. Only a `lasting` one outlives its process, with a note of its origin."""

    def __init__(self, target: Path, *, lasting: bool) -> None:
        self.path = partial(target)
        self.stated = Stated()
        self._note = self.path.with_name(f"{self.path.name}.json") if lasting else None
        if self._note:
            with suppress(OSError, ValueError, TypeError):
                self.stated = Stated(*json.loads(self._note.read_bytes()))
                return
        self.discard()

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def expect(self, stated: Stated) -> None:
        """Take in a reply's claims, unless they describe another file than the one begun."""
        pairs = list(zip(self.stated if self.size else Stated(), stated, strict=True))
        differs = any(old and new and old != new for old, new in pairs)
        if differs or (stated.size is not None and self.size > stated.size):
            raise Spoilt("it changed on the server during the download")
        self.stated = Stated._make(old if new is None else new for old, new in pairs)
        if self._note and not self.size:  # so that a full disk cannot cost a draft its note
            self._note.write_text(json.dumps(self.stated), encoding="utf-8")

    def extend(self, start: int, pieces: Iterator[bytes], progress: Progress) -> None:
        """Add pieces that begin at byte `start`. What is there already must be the same in them."""
        with self.path.open("rb+" if self.size else "wb+") as file:
            file.seek(start)
            for piece in pieces:
                there = file.read(len(piece))
                if not piece.startswith(there):
                    raise Spoilt("it changed on the server during the download")
                file.write(piece[len(there) :])
                progress(file.tell(), self.stated.size)
            file.flush()
            os.fsync(file.fileno())
            known = self.stated.size or self.size
            if file.tell() < known:
                raise FetchError(f"cut off after {file.tell():,} of {known:,} bytes")

    def check(self, verify: Callable[[Path, Stated], None]) -> None:
        try:
            require_md5(self.path, self.stated.md5)
            verify(self.path, self.stated)
        except OSError as error:
            raise Spoilt(str(error)) from None

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        if self._note:
            self._note.unlink(missing_ok=True)


class Fetcher:
    """Any number of threads may share one, as long as no two fetch the same file."""

    def __init__(self, retries: int = 5, timeout: float = 30, backoff: float = 0.25) -> None:
        self.retries, self.timeout = retries, timeout
        self._retry = Retry(
            retries,
            status_forcelist={408, 429, *range(500, 600)},
            backoff_factor=backoff,
            backoff_jitter=backoff,
            backoff_max=30,
        )
        self._local = threading.local()
        self._stopped = threading.Event()
        self._paused_until = 0.0

    def fetch(
        self,
        url: str,
        target: Path,
        verify: Callable[[Path, Stated], None],
        progress: Progress = lambda done, total: None,
        *,
        lasting: bool = False,
    ) -> None:
        """Do nothing if `target` exists. `verify` raises `OSError` for a file that is wrong.

        With `lasting`, a later call goes on where this one failed or was killed.
        """
        if target.exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = Draft(target, lasting=lasting)
        try:
            for tries_left in reversed(range(self.retries + 1)):
                try:
                    self._complete(url, draft, progress)
                    draft.check(verify)
                    break
                except Spoilt:
                    draft.discard()
                    if not tries_left:
                        raise
            draft.path.replace(target)
        except FetchError as error:
            raise type(error)(f"{url}: {error}") from None
        finally:
            if not lasting or not draft.size:
                draft.discard()

    @contextmanager
    def side_by_side(
        self, work: Callable[[A], B], items: Iterable[A], threads: int
    ) -> Iterator[Iterator[B]]:
        """Results as they finish, so that a slow item holds up one thread only.

        Leaving the block makes the fetches that are under way give up, even in a pause.
        """

        def results() -> Iterator[B]:
            submitted = (pool.submit(work, item) for item in items)
            pending = set(islice(submitted, 2 * threads))
            while pending:
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
                pending.update(islice(submitted, len(done)))

        pool = ThreadPoolExecutor(threads)
        try:
            yield results()
        finally:
            self._stopped.set()
            pool.shutdown(cancel_futures=True)
            self._stopped.clear()

    def _complete(self, url: str, draft: Draft, progress: Progress) -> None:
        """Only tries in a row that bring next to nothing use up the retries."""
        retry = self._retry
        while True:
            self._wait(retry.get_backoff_time())
            before, began = draft.size, time.monotonic()
            try:
                self._transfer(url, draft, progress)
                # Without a stated size a cut looks like the end, so ask until nothing is added.
                if draft.stated.size is not None or draft.size == before:
                    return
            except (Refused, Spoilt):
                raise
            except FetchError:
                if draft.size - before > SLOWEST * (time.monotonic() - began):
                    retry = self._retry
                elif retry.total:
                    retry = retry.increment()
                else:
                    raise

    def _transfer(self, url: str, draft: Draft, progress: Progress) -> None:
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
        start = draft.size - min(OVERLAP, draft.size // 2)
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        try:
            reply = self._local.session.get(url, headers=headers, stream=True, timeout=self.timeout)
            with reply:
                status = reply.status_code
                if status == 416:
                    raise Spoilt("it became shorter on the server during the download")
                if self._retry.is_retry("GET", status):
                    self._pause(reply)
                    raise FetchError(f"HTTP {status}")
                if status not in (200, 206):
                    raise Refused(f"HTTP {status}")
                if status == 200:  # the server sends all of it
                    start = 0
                draft.expect(_stated(reply, start))
                draft.extend(start, self._pieces(reply), progress)
        except ProtocolError:
            raise FetchError(f"cut off after {draft.size:,} bytes") from None
        except (requests.RequestException, HTTPError) as error:
            raise FetchError(type(error).__name__) from None

    def _pieces(self, reply: requests.Response) -> Iterator[bytes]:
        """Unlike `iter_content`, `read1` neither waits for a full piece nor loses one to a cut."""
        since, count = time.monotonic(), 0
        while piece := reply.raw.read1(PIECE, decode_content=True):
            yield piece
            count += len(piece)
            if self._stopped.is_set():
                raise Refused("stopped")
            seconds = time.monotonic() - since
            if seconds > self.timeout:
                if count < SLOWEST * seconds:
                    raise FetchError(f"slower than {SLOWEST:,} bytes a second")
                since, count = time.monotonic(), 0

    def _pause(self, reply: requests.Response) -> None:
        """Hold back all threads, since a server that is overloaded by one is so by all."""
        with suppress(InvalidHeader, ValueError, OverflowError):
            seconds = min(self._retry.get_retry_after(reply.raw) or 0, LONGEST_PAUSE)
            now = time.monotonic()
            if seconds and now > self._paused_until:
                log.info("The server asks for a pause; waiting %.0f s.", seconds)
            self._paused_until = max(self._paused_until, now + seconds)

    def _wait(self, seconds: float) -> None:
        """For `seconds`, and then for the end of any pause."""
        while not self._stopped.wait(seconds):
            seconds = self._paused_until - time.monotonic()
            if seconds <= 0:
                return
        raise Refused("stopped")


def require_md5(path: Path, expected: str | None) -> None:
    if expected:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        if found.hexdigest() != expected:
            raise OSError(f"its MD5 is {found.hexdigest()}, not {expected}")


def _stated(reply: requests.Response, start: int) -> Stated:
    header = reply.headers.get
    size = None
    if "Content-Range" in reply.headers:
        whole = re.search(r"/(\d+)", header("Content-Range", ""))
        size = int(whole[1]) if whole else None
    elif reply.raw.length_remaining is not None:
        size = start + reply.raw.length_remaining
    md5 = re.search(r"md5=([\w+/]{22}==)", header("x-goog-hash", ""))
    version = header("ETag") or header("Last-Modified")
    return Stated(size, version, base64.b64decode(md5[1]).hex() if md5 else None)
