"""A file on the hub, read a piece at a time, so that its header costs no download of weights."""

import io
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

PIECE = 2**21  # bytes. A header is mostly vocabulary, and has 2 to 20 MB


def open_remote(repository: str, filename: str, revision: str | None) -> io.BufferedReader:
    url = hf_hub_url(repository, filename, revision=revision)
    return io.BufferedReader(_RemoteFile(url), PIECE)


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self.url, self.position = url, 0
        _, self.size = self._fetch(0, 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self.position)
        data = self._fetch(self.position, count)[0] if count > 0 else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _fetch(self, start: int, count: int) -> tuple[bytes, int]:
        """Those bytes, and the size of the whole file."""
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        headers, timeout = build_hf_headers() | wanted, constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", self.url, headers=headers, timeout=timeout, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise ValueError("the hub does not send parts of files. Get it with `hf download`.")
            return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])
