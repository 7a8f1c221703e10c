"""Where a model's files are: a folder, or one commit of a Hugging Face repository."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache


class Source:
    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, trust_remote_code: bool
    ) -> None:
        self.name = os.path.expanduser(name)
        self.is_folder = Path(self.name).is_dir()
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        if not self.is_folder:
            first = self.file("config.json") or self.file("tokenizer_config.json")
            # Pin the commit: all files then agree, and cached ones load without the network.
            self.revision = first.parent.name if first else revision

    @property
    def options(self) -> dict[str, Any]:
        """For Transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, filename: str) -> Path | None:
        """The local path of a file, downloaded if need be. None if the model has no such file."""
        if self.is_folder:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError as error:
            raise ValueError(f"{self.name!r} is neither a folder nor a model's name.") from error
        except Exception as error:
            # Offline, a model that is in the cache is taken to be all there.
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            cached = try_to_load_from_cache(self.name, "config.json", revision=self.revision)
            if is_offline and isinstance(cached, str):
                return None
            raise ValueError(f"Cannot get {self.name!r}: {self._diagnose(error)}") from error

    def json(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        if path is None:
            raise ValueError(f"{self.name!r} has no {filename}. Is it a Transformers model?")
        with explain_failure(f"Cannot read {path}"):
            return dict(json.loads(path.read_bytes()))  # from bytes, a BOM or UTF-16 does no harm

    def _diagnose(self, error: Exception) -> str:
        if isinstance(error, errors.GatedRepoError):
            return "it is gated. Accept its terms on Hugging Face, then run `hf auth login`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self.revision!r}."
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            return (
                "it is not a folder, and Hugging Face offers no such model. Check the spelling; "
                "for a private model, run `hf auth login`."
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                "it is not in the local cache, and Hugging Face cannot be reached. "
                "Check the network and HF_HUB_OFFLINE, or give a folder."
            )
        return summarise(error)


@contextmanager
def explain_failure(what: str) -> Iterator[None]:
    """Readers of damaged files raise errors of every kind. Make each a one-line ValueError."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}: {summarise(error)}") from error


def summarise(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:400] or type(error).__name__
