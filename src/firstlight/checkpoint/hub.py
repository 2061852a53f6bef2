"""Downloads from the Hugging Face hub or a mirror of it, and falls back on the cache when neither answers."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from firstlight.console import log
from firstlight.errors import Cause, StartError

SMALL_FILES = ["*.json", "*.jinja"]
WEIGHT_FILES = ["*.safetensors"]
DUPLICATES = ["*/*", "consolidated*"]  # other frameworks' copies of the same weights


@dataclass(frozen=True)
class Hub:
    revision: str | None = None
    cache: str | None = None
    token: str | None = None

    def fetch(self, repository: str, patterns: list[str]) -> Path:
        """The folder that holds the repository's files that match `patterns`."""
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            return self._cached(repository, patterns, "HF_HUB_OFFLINE is set")
        try:
            return self._download(repository, patterns)
        except Exception as error:  # the client raises its transport's errors as well as its own
            return self._recover(repository, patterns, error)

    def _download(self, repository: str, patterns: list[str], offline: bool = False) -> Path:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(
                repository,
                revision=self.revision,
                cache_dir=self.cache,
                token=self.token,
                allow_patterns=patterns,
                ignore_patterns=DUPLICATES,
                local_files_only=offline,
            )
        )

    def _cached(self, repository: str, patterns: list[str], reason: str) -> Path:
        from huggingface_hub import constants

        try:
            return self._download(repository, patterns, offline=True)
        except (OSError, ValueError) as error:
            raise StartError(
                Cause.HUB_ACCESS,
                f"{repository} is not a local folder, is not in the cache, and cannot be downloaded: {reason}.",
                "unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "check the network and any proxy settings",
                "or set HF_ENDPOINT to a mirror, or VLLM_USE_MODELSCOPE=true",
                "or download the model elsewhere and pass its folder",
            ) from error

    def _recover(self, repository: str, patterns: list[str], error: Exception) -> Path:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            fixes = "accept its terms on the model's page", "then set HF_TOKEN to a token of that account"
            raise StartError(Cause.HUB_ACCESS, f"{repository} is gated, and this account has no access.", *fixes)
        if isinstance(error, errors.RevisionNotFoundError):
            message = f"{repository} has no revision {self.revision}."
            raise StartError(Cause.MODEL_NOT_FOUND, message, "correct or drop --revision")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)) or status == 404:
            message = f"{repository} is neither a local folder nor a model that {constants.ENDPOINT} shows."
            fixes = "check the spelling: a hub id is OWNER/NAME", "if the model is private, set HF_TOKEN"
            raise StartError(Cause.MODEL_NOT_FOUND, message, *fixes)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.EDQUOT):
            message = f"{repository} cannot be saved in {self.cache or constants.HF_HUB_CACHE}: {error.strerror}."
            raise StartError(Cause.HUB_ACCESS, message, "pass --download-dir with a writable folder that has room")
        detail = f"answered {status}" if status else f"did not answer ({type(error.__cause__ or error).__name__})"
        folder = self._cached(repository, patterns, f"{constants.ENDPOINT} {detail}")
        log.warning("%s %s, so the cached copy of %s is used.", constants.ENDPOINT, detail, repository)
        return folder
