"""A model's files, from a folder or from the Hugging Face Hub.

Files are asked for by name, because a mirror may have no listing. The Hub's client is not left to decide
what is absent: when a request fails, it turns to its cache without a word.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

import structlog
from huggingface_hub import constants, get_cached_repo_tree, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import disable_progress_bars

from gateway_service.errors import StartupError

log = structlog.get_logger()

BRANCH = "main"


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, name: str) -> Path | None:
        """`None` only if the model is known to have no such file."""
        file = self.path / name
        return file if file.is_file() else None


def open_model(model: str, required: str) -> ModelFolder:
    """`required` names a file that the caller cannot do without. Asking for it fixes the revision."""
    if Path(model).is_dir():
        return ModelFolder(Path(model))
    try:
        return _Snapshot(model, required)
    except HFValidationError:
        raise StartupError(f"Cannot load the model {model!r}: it is not a folder, nor a hub id.") from None


class _Snapshot(ModelFolder):
    """One commit of a model, in the cache that all users of the Hub's client share."""

    def __init__(self, model: str, required: str) -> None:
        self._model, self._required = model, required
        self._cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        self._cache /= repo_folder_name(repo_id=model, repo_type="model")
        self._outage: str | None = None
        self._commit = self._choose_commit()
        self._listing = self._cached_listing()
        super().__init__(self._cache / "snapshots" / self._commit)
        if self.find(required) is None:
            raise self._refusal(required, "the model has no such file")
        if self._commit != self._cached_commit():
            _remember(self._cache / "refs" / BRANCH, self._commit)

    def find(self, name: str) -> Path | None:
        if file := super().find(name):
            return file
        if self._is_known_absent(name):
            return None
        if self._outage:
            raise self._not_cached(name)
        try:
            file = self._download(name)
        except Exception as error:  # The Hub's client raises those of its HTTP library too.
            raise self._refusal(name, _describe(error)) from None
        if file not in (None, self.path / name):
            raise self._refusal(name, f"the Hub gave it from another revision than {self._commit}")
        return file

    def _choose_commit(self) -> str:
        try:
            commit = self._ask_commit(BRANCH)
        except Exception as error:
            self._outage = _describe(error)
            commit = self._cached_commit()
            if commit is None and constants.HF_HUB_OFFLINE:
                raise self._not_cached(self._required) from None
            if commit is None or _says_absent(error):
                raise self._refusal(self._required, self._outage) from None
            if not constants.HF_HUB_OFFLINE:
                log.warning("using the cached model", model=self._model, commit=commit, cause=self._outage)
        if not (commit and commit.isalnum()):
            raise self._refusal(self._required, "the answer names no commit, so it is not from a Hub")
        return commit

    def _ask_commit(self, revision: str) -> str | None:
        url = hf_hub_url(self._model, self._required, revision=revision)
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash

    def _download(self, name: str) -> Path | None:
        try:
            with disable_progress_bars():
                return Path(hf_hub_download(self._model, name, revision=self._commit))
        except Exception as error:
            if not _says_absent(error) or name in self._listing:
                raise
        # A mirror that has dropped the whole commit answers 404 too. Then this raises.
        self._ask_commit(self._commit)
        # The client itself notes an absence only if the answer has the real Hub's headers.
        _remember(self._absence(name), "")
        return None

    def _cached_commit(self) -> str | None:
        ref = self._cache / "refs" / BRANCH
        return ref.read_text().strip() if ref.is_file() else None

    def _absence(self, name: str) -> Path:
        return self._cache / ".no_exist" / self._commit / name

    def _cached_listing(self) -> set[str]:
        """`snapshot_download` leaves a listing, and no other note of what is absent."""
        try:
            return {file.path for file in get_cached_repo_tree(self._model, revision=self._commit)}
        except CachedRepoTreeNotFoundError:
            return set()

    def _is_known_absent(self, name: str) -> bool:
        if self._listing:
            return name not in self._listing
        return self._absence(name).is_file()

    def _not_cached(self, name: str) -> StartupError:
        advice = "Run this command once with the Hub in reach, or give a folder with the whole model"
        return self._refusal(name, f"it is not in the cache, and {self._outage}. {advice}")

    def _refusal(self, name: str, cause: str) -> StartupError:
        return StartupError(f"{self._model!r} is not a folder, and its {name} cannot be fetched: {cause}.")


def _http_error(error: BaseException) -> HfHubHTTPError | None:
    return next((one for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError)), None)


def _says_absent(error: Exception) -> bool:
    """A 404 for the repository, the revision or a download that was just offered says something else."""
    if (http_error := _http_error(error)) is None:
        return False
    response = http_error.response
    is_about_file = response.headers.get("X-Error-Code") in (None, "EntryNotFound")
    return response.status_code == 404 and response.request.method == "HEAD" and is_about_file


def _describe(error: Exception) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if (http_error := _http_error(error)) is None:
        cause = error.__cause__ or error
        return f"the request failed ({type(cause).__name__}: {_one_line(str(cause))})"
    response = http_error.response
    answer = f"the Hub answered {response.status_code} {response.reason_phrase}"
    if http_error.server_message:
        answer += f" ({_one_line(http_error.server_message)})"
    if response.status_code in (401, 403):
        answer += ". Check the name; a gated or private model needs HF_TOKEN"
    return answer


def _one_line(text: str) -> str:
    return " ".join(text.split())[:300].rstrip(".")


def _remember(path: Path, text: str) -> None:
    """Other processes may be reading. A cache that is read-only just learns nothing."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_text(text)
            draft.replace(path)
