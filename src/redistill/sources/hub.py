"""Data set repositories on the Hugging Face Hub. Their files are fetched once, into the Hub's own cache."""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from redistill.errors import RedistillError
from redistill.runtime.console import notice
from redistill.sources.cache import cache_folder
from redistill.store.files import digest_of_json, write_whole

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(?:/(.*))?")
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that has access to it."
_TIMEOUT_SECONDS = 30


class Unreachable(RedistillError):
    pass


class Repository(NamedTuple):
    """A repository at one commit."""

    name: str
    commit: str
    files: list[str]

    def fetch(self, names: Sequence[str], again: bool = False) -> list[Path]:
        """The files on disk. One that was fetched before needs no network, unless it is wanted `again`."""
        from huggingface_hub import hf_hub_download

        def fetch_one(name: str) -> Path:
            with hub_errors(f"{name} of {self.name}"):
                path = hf_hub_download(self.name, name, repo_type="dataset", revision=self.commit, force_download=again)
            return Path(path)

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(fetch_one, names))


def is_hub(location: Path) -> bool:
    return location.parts[:1] == ("hf:",)


def address_of(repository: str) -> str:
    """A repository's hf:// address, from OWNER/NAME, that address or the URL of its page."""
    return "hf://datasets/" + re.sub(r"^(hf:/+|https://huggingface\.co/)datasets/", "", repository).rstrip("/")


def repository_name(repository: str) -> str:
    """OWNER/NAME, from any form that `address_of` takes."""
    match = _ADDRESS.fullmatch(address_of(repository))
    if match is None or match[2] or match[3]:
        raise RedistillError(f"{repository} is not a repository's name. Write OWNER/NAME.")
    return match[1]


def find_dataset(address: str) -> tuple[Repository, str]:
    """The repository of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, and the path in it."""
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise RedistillError(f"{address} is not a Hub data set's address. Write hf://datasets/OWNER/NAME.")
    name, revision, below = match.groups()
    return _repository(name, revision and unquote(revision)), below or ""


def _repository(name: str, revision: str | None) -> Repository:
    """The repository as it is now or, on a machine with no network, as it was last seen."""
    from huggingface_hub import HfApi

    api = HfApi()
    path = cache_folder() / "hub-listings" / f"{digest_of_json([api.endpoint, name, revision])}.json"
    last_seen = Repository(*json.loads(path.read_bytes())) if path.is_file() else None
    try:
        with hub_errors(name):
            commit = api.dataset_info(name, revision=revision, timeout=_TIMEOUT_SECONDS).sha or "main"
            if last_seen and last_seen.commit == commit:
                return last_seen
            # The listing that comes with `dataset_info` stops at 50,000 files.
            files = api.list_repo_files(name, repo_type="dataset", revision=commit)
    except Unreachable:
        if last_seen is None:
            raise
        notice(f"cannot reach the Hub: using {name} as it was last seen")
        return last_seen
    repository = Repository(name, commit, sorted(files))
    write_whole(path, json.dumps(repository).encode())
    return repository


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Turns a failed call of `huggingface_hub` into a refusal."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

    try:
        yield
    except HFValidationError:
        raise RedistillError(f"{what} is not a repository's name. Write OWNER/NAME.") from None
    except Exception as error:
        # The library's HTTP client differs between its releases, and so do the classes of its errors.
        is_about_the_disk = isinstance(error, OSError) and (error.filename or error.errno in (ENOSPC, EDQUOT))
        if isinstance(error, RedistillError) or is_about_the_disk:
            raise
        cause = error if hasattr(error, "response") or not hasattr(error.__cause__, "response") else error.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, GatedRepoError):
            raise RedistillError(f"{what} is gated. Accept its terms on its Hub page. {_LOG_IN}") from None
        if isinstance(cause, RevisionNotFoundError):
            raise RedistillError(f"{what} has no such revision. Check what follows the @.") from None
        if status in (401, 403, 404):
            raise RedistillError(
                f"the Hub refused {what} (HTTP {status}): the token is wrong or lacks access, or there is no such "
                f"data set. Check the name. {_LOG_IN}"
            ) from None
        reason = " ".join(str(getattr(cause, "server_message", None) or cause).split()).rstrip(".")
        if status is not None and status >= 400:
            refusal = Unreachable if status == 429 or status >= 500 else RedistillError
            remedy = " Wait, and run the same command again." if refusal is Unreachable else ""
            raise refusal(f"the Hub answered HTTP {status} for {what}: {reason:.300}.{remedy}") from None
        raise Unreachable(
            f"the connection to the Hub failed for {what}: {reason or type(cause).__name__:.200}. "
            "Run the same command again: files that were finished are kept."
        ) from None
