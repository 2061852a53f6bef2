"""Downloads from ModelScope."""

import glob
import os
from collections.abc import Callable
from pathlib import Path

from firstlight.checkpoint.hub import Answer, ignored, names_in, wanted
from firstlight.console import log
from firstlight.errors import Cause, StartError


class ModelScope:
    """One repository at one revision."""

    def __init__(self, repository: str, revision: str | None, cache: str | None) -> None:
        # Otherwise its client asks a cloud metadata address which region this is.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        try:
            import modelscope_hub
        except ImportError as error:
            message = "ModelScope was asked for, but its client is not installed."
            fixes = "pip install 'firstlight[modelscope]'", "or unset VLLM_USE_MODELSCOPE"
            raise StartError(Cause.HUB_ACCESS, message, *fixes) from error
        self._client, self._repository, self._revision, self._cache = modelscope_hub, repository, revision, cache
        self._unreachable: str | None = None  # why, so that the wait is not repeated

    def _ask(self, online: Callable[[], Answer], offline: Callable[[], Answer]) -> Answer:
        hub, is_news = self._client, not self._unreachable
        try:
            if is_news:
                return online()
        except (hub.NotExistError, hub.InvalidParameter) as error:
            message = f"{self._repository} is neither a local folder nor a model that ModelScope shows."
            raise StartError(Cause.MODEL_NOT_FOUND, message, "check the spelling: an id is OWNER/NAME") from error
        except (hub.HubError, OSError) as error:
            self._unreachable = f"ModelScope could not supply {self._repository}: {' '.join(str(error).split()):.200}"
        try:
            answer = offline()
        except (hub.HubError, OSError, ValueError) as error:
            fixes = "check the network, and MODELSCOPE_API_TOKEN if the model is private", "or pass the model's folder"
            raise StartError(Cause.HUB_ACCESS, str(self._unreachable), *fixes) from error
        if is_news:
            log.warning("%s The cached copy is used.", self._unreachable)
        return answer

    def _listed(self) -> dict[str, int]:
        files = self._client.HubApi().list_repo_files(self._repository, "model", revision=self._revision)
        return {file.path: file.size for file in files if not file.is_dir}

    def sizes(self) -> dict[str, int]:
        def cached() -> dict[str, int]:
            folder = self._download(["*"], offline=True)
            return {name: (folder / name).stat().st_size for name in names_in(folder)}

        return self._ask(self._listed, cached)

    def names(self) -> list[str]:
        return list(self.sizes())

    def fetch(self, patterns: list[str]) -> Path:
        """The folder that holds the repository's files that match `patterns`."""

        def download() -> Path:
            return self._download([glob.escape(name) for name in wanted(list(self._listed()), patterns)] or patterns)

        return self._ask(download, lambda: self._download(patterns, offline=True))

    def _download(self, patterns: list[str], offline: bool = False) -> Path:
        folder = self._client.HubApi().download_repo(
            self._repository,
            "model",
            revision=self._revision,
            cache_dir=self._cache,
            allow_patterns=patterns,
            ignore_patterns=ignored(patterns),
            local_files_only=offline,
        )
        return Path(folder)
