"""Downloads from ModelScope."""

import os
from dataclasses import dataclass
from pathlib import Path

from firstlight.checkpoint.hub import DUPLICATES
from firstlight.console import log
from firstlight.errors import Cause, StartError


@dataclass(frozen=True)
class ModelScope:
    cache: str | None = None

    def fetch(self, repository: str, revision: str | None, patterns: list[str]) -> Path:
        """The folder that holds the repository's files that match `patterns`."""
        # Otherwise its client asks a cloud metadata address which region this is.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        try:
            import modelscope_hub as hub
        except ImportError as error:
            message = "ModelScope was asked for, but its client is not installed."
            fixes = "pip install 'firstlight[modelscope]'", "or unset VLLM_USE_MODELSCOPE"
            raise StartError(Cause.HUB_ACCESS, message, *fixes) from error
        try:
            return self._download(repository, revision, patterns, offline=False)
        except (hub.NotExistError, hub.InvalidParameter) as error:
            message = f"{repository} is neither a local folder nor a model that ModelScope shows."
            raise StartError(Cause.MODEL_NOT_FOUND, message, "check the spelling: an id is OWNER/NAME") from error
        except (hub.HubError, OSError) as error:
            reason = f"ModelScope could not supply {repository}: {' '.join(str(error).split()):.200}"
        try:
            folder = self._download(repository, revision, patterns, offline=True)
        except (hub.HubError, OSError, ValueError) as error:
            fixes = "check the network, and MODELSCOPE_API_TOKEN if the model is private", "or pass the model's folder"
            raise StartError(Cause.HUB_ACCESS, reason, *fixes) from error
        log.warning("%s The cached copy is used.", reason)
        return folder

    def _download(self, repository: str, revision: str | None, patterns: list[str], offline: bool) -> Path:
        from modelscope_hub import HubApi

        return Path(
            HubApi().download_repo(
                repository,
                "model",
                revision=revision,
                cache_dir=self.cache,
                allow_patterns=patterns,
                ignore_patterns=DUPLICATES,
                local_files_only=offline,
            )
        )
