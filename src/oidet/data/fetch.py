"""Fetching one file over HTTP: verified, atomic, retried and resumed."""

import base64
import hashlib
import re
import threading
from collections.abc import Callable
from pathlib import Path

import requests
import tenacity

from oidet.atomic import partial

PIECE = 1 << 16


class FetchError(OSError):
    """Another try may succeed."""


class Refused(FetchError):
    """The server will answer the same again."""


class Fetcher:
    def __init__(self, retries: int = 5, timeout: float = 30, backoff: float = 0.5) -> None:
        self.retries, self.timeout, self.backoff = retries, timeout, backoff
        self._local = threading.local()

    def fetch(
        self,
        url: str,
        target: Path,
        verify: Callable[[Path], None] = lambda _: None,
        progress: Callable[[int, int | None], None] = lambda done, total: None,
    ) -> None:
        """Do nothing if `target` exists. `verify` raises `OSError` for a file that is wrong."""
        if target.exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = partial(target)
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: type(e) is FetchError),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=tenacity.wait_random_exponential(self.backoff, max=30),
            reraise=True,
        ):
            with attempt:
                try:
                    md5 = self._transfer(url, draft, progress)
                except requests.RequestException as error:
                    raise FetchError(f"{url}: {type(error).__name__}") from None
                try:
                    require_md5(draft, md5)
                    verify(draft)
                except OSError as error:
                    draft.unlink()
                    raise FetchError(f"{url}: {error}") from None
        draft.replace(target)

    def _transfer(
        self, url: str, draft: Path, progress: Callable[[int, int | None], None]
    ) -> str | None:
        """Append what `draft` lacks. Returns the whole file's MD5, if the server states it."""
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
        done = draft.stat().st_size if draft.exists() else 0
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
        with self._local.session.get(
            url, headers=headers, stream=True, timeout=self.timeout
        ) as reply:
            status = reply.status_code
            if status == 416:  # the draft is as long as the file or longer, but was never verified
                draft.unlink(missing_ok=True)
                return self._transfer(url, draft, progress) if done else None
            if status not in (200, 206):
                passing = status >= 500 or status in (408, 429)
                raise (FetchError if passing else Refused)(f"{url}: HTTP {status}")
            done = done if status == 206 else 0
            length = reply.headers.get("Content-Length")
            total = done + int(length) if length else None
            with draft.open("ab" if done else "wb") as file:
                for piece in reply.iter_content(PIECE):
                    done += file.write(piece)
                    progress(done, total)
            if total and done < total:
                raise FetchError(f"{url}: cut off after {done:,} of {total:,} bytes")
            stated = re.search(r"md5=([\w+/]{22}==)", reply.headers.get("x-goog-hash", ""))
            return base64.b64decode(stated[1]).hex() if stated else None


def require_md5(path: Path, expected: str | None) -> None:
    if expected:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        if found.hexdigest() != expected:
            raise OSError(f"its MD5 is {found.hexdigest()}, not {expected}")
