"""Downloads from the Hugging Face hub or a mirror of it, and falls back on the cache when neither answers."""

import errno
import os
from fnmatch import fnmatchcase
from pathlib import Path

from firstlight.console import log
from firstlight.errors import Cause, StartError

SMALL_FILES = ["*.json", "*.jinja"]
WEIGHT_FILES = ["*.safetensors"]
DUPLICATES = ["*/*", "consolidated*"]  # other frameworks' copies of the same weights
ANSWER_SECONDS = 10


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Hub:
    def __init__(self, cache: str | None, token: str | None) -> None:
        self._cache, self._token = cache, token
        self._unreachable: str | None = None  # why, so that the wait is not repeated

    def fetch(self, repository: str, revision: str | None, patterns: list[str]) -> Path:
        """The folder that holds the repository's files that match `patterns`."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE or self._unreachable:
            return self._cached(repository, revision, patterns)
        try:
            return self._current_copy(repository, revision, patterns) or self._snapshot(repository, revision, patterns)
        except Exception as error:  # the client raises its transport's errors as well as its own
            self._unreachable = f"{constants.ENDPOINT} {self._explain(repository, revision, error)}"
        folder = self._cached(repository, revision, patterns)
        log.warning("%s, so the cached copy of %s is used.", self._unreachable, repository)
        return folder

    def _current_copy(self, repository: str, revision: str | None, patterns: list[str]) -> Path | None:
        """The cached folder, if the hub has nothing that it lacks. Unlike a download, asking has a time limit."""
        from huggingface_hub import HfApi, try_to_load_from_cache

        listed = HfApi(token=self._token).model_info(repository, revision=revision, timeout=ANSWER_SECONDS)
        names = [item.rfilename for item in listed.siblings or []]
        wanted = [name for name in names if _matches(name, patterns) and not _matches(name, DUPLICATES)]
        found = [
            try_to_load_from_cache(repository, name, cache_dir=self._cache, revision=listed.sha) for name in wanted
        ]
        return Path(str(found[0])).parent if found and all(isinstance(path, str) for path in found) else None

    def _snapshot(self, repository: str, revision: str | None, patterns: list[str], offline: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            repository,
            revision=revision,
            cache_dir=self._cache,
            token=self._token,
            allow_patterns=patterns,
            ignore_patterns=DUPLICATES,
            local_files_only=offline,
        )
        return Path(folder)

    def _cached(self, repository: str, revision: str | None, patterns: list[str]) -> Path:
        try:
            return self._snapshot(repository, revision, patterns, offline=True)
        except (OSError, ValueError) as error:
            reason = self._unreachable or "HF_HUB_OFFLINE is set"
            raise StartError(
                Cause.HUB_ACCESS,
                f"{repository} is not a local folder, is not whole in the cache, and cannot be downloaded: {reason}.",
                "check the network and any proxy settings" if self._unreachable else "unset HF_HUB_OFFLINE",
                "or set HF_ENDPOINT to a mirror, or VLLM_USE_MODELSCOPE=true",
                "or download the model elsewhere and pass its folder",
            ) from error

    def _explain(self, repository: str, revision: str | None, error: Exception) -> str:
        """Raises where the hub's answer is final. Otherwise says what it did."""
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            fixes = "accept its terms on the model's page", "then set HF_TOKEN to a token of that account"
            raise StartError(Cause.HUB_ACCESS, f"{repository} is gated, and this account has no access.", *fixes)
        if isinstance(error, errors.RevisionNotFoundError):
            raise StartError(Cause.MODEL_NOT_FOUND, f"{repository} has no revision {revision}.", "correct --revision")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)) or status == 404:
            message = f"{repository} is neither a local folder nor a model that {constants.ENDPOINT} shows."
            fixes = "check the spelling: a hub id is OWNER/NAME", "if the model is private, set HF_TOKEN"
            raise StartError(Cause.MODEL_NOT_FOUND, message, *fixes)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.EDQUOT):
            message = f"{repository} cannot be saved in {self._cache or constants.HF_HUB_CACHE}: {error.strerror}."
            raise StartError(Cause.HUB_ACCESS, message, "pass --download-dir with a writable folder that has room")
        return f"answered {status}" if status else f"did not answer ({type(error).__name__})"
