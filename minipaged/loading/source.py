"""Where a model's files are: a folder, or one commit of a Hugging Face repository."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    model_info,
    try_to_load_from_cache,
)

from minipaged.checks import explain_failure, summarise

NOT_OFFERED = (401, 403, 404)  # the hub does not tell a private model from a missing one
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", ADAPTER_CONFIG, "tokenizer_config.json")  # all but a GGUF model has one
GGUF = "*.[gG][gG][uU][fF]"


class Source:
    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, trust_remote_code: bool
    ) -> None:
        self.name = os.path.expanduser(name)
        self.is_folder = Path(self.name).is_dir()
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        self.is_offline = False  # then only what was downloaded before is used
        self._why_offline = "Hugging Face does not give it"
        self._on_hub: set[str] = set()  # offline, it is empty unless we have been online before
        # Where the hub's client keeps the repository, and the commit that the revision last meant.
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        self._ref = self._cache / "refs" / (revision or "main")
        if not self.is_folder:
            if os.path.isfile(self.name):
                raise ValueError(f"{self.name!r} is a file. Give the folder that holds the model.")
            self._open_repository()

    @property
    def options(self) -> dict[str, Any]:
        """For Transformers' `from_pretrained`."""
        return {
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
            "local_files_only": self.is_offline,
        }

    def has(self, filename: str) -> bool:
        """It downloads nothing."""
        if self.is_folder:
            return Path(self.name, filename).is_file()
        return filename in self._on_hub or (self.is_offline and bool(self.cached(filename)))

    def file(self, filename: str) -> Path | None:
        """The local path of a file, downloaded if need be. None if the model has no such file."""
        if self.is_folder:
            return Path(self.name, filename) if self.has(filename) else None
        if self.is_offline:
            path = self.cached(filename)
            if path is None and filename in self._on_hub:
                raise ValueError(
                    f"{self.name!r} is only partly downloaded: {filename} is missing, and "
                    f"{self._why_offline}."
                )
            return path
        if filename not in self._on_hub:
            return None
        with explain_failure(f"Cannot download {filename} of {self.name!r}"):
            return Path(hf_hub_download(self.name, filename, revision=self.revision))

    def json(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        if path is None:
            hint = self.what_it_may_be() or " Is it a Transformers model?"
            raise ValueError(f"{self.name!r} has no {filename}.{hint}")
        with explain_failure(f"Cannot read {path}"):
            # From bytes, a BOM or UTF-16 does no harm.
            return dict(json.loads(path.read_bytes(), object_hook=_special_float))

    def what_it_may_be(self) -> str:
        """A sentence to follow the news that a file is missing, or else nothing."""
        folder = Path(self.name)
        if self.is_offline:
            return f" It may be only partly downloaded, and {self._why_offline}."
        inner = [
            path.parent
            for name in ("config.json", ADAPTER_CONFIG)
            for path in folder.glob(f"*/{name}")
        ]
        inner.sort(key=lambda path: (len(path.name), path.name))  # checkpoint-1000 after -500
        return f" Did you mean {str(inner[-1])!r}?" if inner else ""

    def how_to_edit(self) -> str:
        """A sentence to follow advice about the model's folder, or else nothing."""
        return "" if self.is_folder else f" `hf download {self.name} --local-dir DIR` makes one."

    def cached(self, filename: str) -> Path | None:
        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def gguf_files(self) -> list[str]:
        """Their names, with any subfolder. It downloads nothing."""
        names = set(self._on_hub)
        if self.is_folder or self.is_offline:
            # The user's own folder may be huge, so there we look only one level down.
            folder, below = (Path(self.name), "*") if self.is_folder else (self._snapshot(), "**")
            paths = [*folder.glob(GGUF), *folder.glob(f"{below}/{GGUF}")]
            names |= {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
        return sorted(name for name in names if name.lower().endswith(".gguf"))

    def remember_commit(self) -> None:
        """For later use offline. `_pin_commit` has done so only if the model has a config."""
        if not (self.is_folder or self.is_offline) and self._ref.name != self.revision:
            with suppress(OSError):  # the cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                self._ref.write_text(str(self.revision))

    def _snapshot(self) -> Path:
        """The folder of what has been downloaded."""
        commit = self._ref.read_text() if self._ref.is_file() else self.revision or "main"
        return self._cache / "snapshots" / commit

    def _open_repository(self) -> None:
        try:
            self._pin_commit()
        except errors.HFValidationError:
            raise ValueError(f"{self.name!r} is neither a folder nor a model's name.") from None
        except Exception as error:
            self.is_offline = True
            if not (any(map(self.cached, CONFIGS)) or self.gguf_files()):
                raise ValueError(f"Cannot get {self.name!r}: {self._diagnose(error)}") from error
            self._why_offline = f"Hugging Face cannot be reached ({summarise(error)})"
        if self.is_offline:
            self._recall_files()

    def _pin_commit(self) -> None:
        # Unlike the client's other calls, this one has a timeout and does not retry.
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        info = model_info(self.name, revision=self.revision, timeout=timeout)
        self._on_hub = {file.rfilename for file in info.siblings or []}
        if configs := [name for name in CONFIGS if name in self._on_hub]:
            # Downloading by the user's revision records its commit, for later use offline.
            path = hf_hub_download(self.name, configs[0], revision=self.revision)
            # If the hub refuses, as for a gated model, the client gives an older, cached commit.
            self.is_offline = Path(path).parent.name != info.sha
            if not self.is_offline:
                self._remember_files(Path(path))
        if not self.is_offline:
            self.revision = info.sha

    def _remember_files(self, config: Path) -> None:
        with suppress(OSError):  # the cache may be read-only
            _file_list(config).write_text(json.dumps(sorted(self._on_hub)))

    def _recall_files(self) -> None:
        self._on_hub = set()
        for config in filter(None, map(self.cached, CONFIGS)):
            with suppress(OSError, ValueError):  # another program may have downloaded the model
                self._on_hub = set(json.loads(_file_list(config).read_text()))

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


def _file_list(config: Path) -> Path:
    """Offline, this tells a file that the model lacks from one that was never downloaded."""
    snapshot = config.parent  # REPOSITORY/snapshots/COMMIT
    return snapshot.parents[1] / f"minipaged-files-{snapshot.name}.json"


def _special_float(fields: dict[str, Any]) -> Any:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
