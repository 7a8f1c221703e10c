"""Where a model's files are: a folder, or one commit of a Hugging Face repository."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from minipaged.checks import explain_failure, summarise

NOT_OFFERED = (401, 403, 404)  # the hub does not tell a private model from a missing one


class Source:
    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, trust_remote_code: bool
    ) -> None:
        self.name = os.path.expanduser(name)
        self.is_folder = Path(self.name).is_dir()
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        self.is_offline = False
        if not self.is_folder:
            self._pin_commit()

    @property
    def options(self) -> dict[str, Any]:
        """For Transformers' `from_pretrained`."""
        return {
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
            "local_files_only": self.is_offline,
        }

    def file(self, filename: str) -> Path | None:
        """The local path of a file, downloaded if need be. None if the model has no such file."""
        if self.is_folder:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        if cached is not None or self.is_offline:  # the cache also remembers absent files
            return Path(cached) if isinstance(cached, str) else None
        with explain_failure(f"Cannot download {filename} of {self.name!r}"):
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return None

    def json(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        if path is None:
            raise ValueError(f"{self.name!r} has no {filename}. Is it a Transformers model?")
        with explain_failure(f"Cannot read {path}"):
            return dict(json.loads(path.read_bytes()))  # from bytes, a BOM or UTF-16 does no harm

    def _pin_commit(self) -> None:
        """Ask the hub once, without retries. All files then come from one commit."""
        try:
            url = hf_hub_url(self.name, "config.json", revision=self.revision)
            get_hf_file_metadata(url)
            # Downloading by the user's revision records its commit, for later use offline.
            config = hf_hub_download(self.name, "config.json", revision=self.revision)
            self.revision = Path(config).parent.name
        except errors.HFValidationError:
            raise ValueError(f"{self.name!r} is neither a folder nor a model's name.") from None
        except errors.RemoteEntryNotFoundError:
            pass  # a repository that holds only a tokenizer
        except Exception as error:
            self.is_offline = True  # what was downloaded before will do
            if not (self.file("config.json") or self.file("tokenizer_config.json")):
                raise ValueError(f"Cannot get {self.name!r}: {self._diagnose(error)}") from error

    def _diagnose(self, error: Exception) -> str:
        if isinstance(error, errors.GatedRepoError):
            return "it is gated. Accept its terms on Hugging Face, then run `hf auth login`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self.revision!r}."
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in NOT_OFFERED:
            return (
                "it is not a folder, and Hugging Face offers no such model. Check the spelling; "
                "for a private model, run `hf auth login`."
            )
        return (
            "it is not in the local cache, and Hugging Face cannot be reached "
            f"({summarise(error)}). Check the network, or give a folder."
        )
