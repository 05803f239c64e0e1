"""A model's files, in a local folder or on Hugging Face."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from partco_lightning.backbones.weights import Weights, read_others_weights
from partco_lightning.errors import PartCoError

_SECONDS_TO_ANSWER = 10


class Repository(ABC):
    is_complete = True
    """Whether a file that is not found is known not to exist."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def find(self, file: str) -> Path | None:
        """Where the file lies on this machine. None if the model has no such file."""

    def lacking(self, what: str) -> PartCoError:
        return PartCoError(
            f"{self} has no {what}. A backbone is a folder with a config and weights, as "
            "transformers' save_pretrained, or the save_for_hf of timm or open_clip, writes it."
        )

    def config(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        if path is None:
            return {}
        try:
            config = json.loads(path.read_bytes())
        except (ValueError, OSError, RecursionError) as error:
            raise PartCoError(
                f"The {file} of {self} is damaged: {error}. Use another copy."
            ) from error
        if not isinstance(config, dict):
            raise PartCoError(f"The {file} of {self} holds no settings. Use another copy.")
        return config

    def weights(self, files: Sequence[str]) -> Weights | None:
        """Those of the first of `files` that is there, whole or in shards."""
        for file in files:
            if path := self.find(file):
                return read_others_weights(path)
            if index := self.config(f"{file}.index.json"):
                return self._joined(sorted(set(index["weight_map"].values())))
        return None

    def _joined(self, shards: list[str]) -> Weights:
        weights: Weights = {}
        for shard in shards:
            path = self.find(shard) if Path(shard).name == shard else None
            if path is None:
                raise self.lacking(f"{shard}, which its index of shards lists")
            weights.update(read_others_weights(path))
        return weights


class Folder(Repository):
    def find(self, file: str) -> Path | None:
        path = Path(self.name, file)
        return path if path.is_file() else None


class OnHub(Repository):
    """Where the Hub does not serve the model, only what was downloaded before is found."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._refusal: Exception | None = None
        # A download would try each file again for half a minute. This asks once.
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=_SECONDS_TO_ANSWER)
        except Exception as error:  # whichever HTTP client this version of the library uses
            self._refusal = None if _lacks_only_the_file(error) else error
        self.is_complete = self._refusal is None

    def find(self, file: str) -> Path | None:
        only_cached = self._refusal is not None
        try:
            return Path(hf_hub_download(self.name, file, local_files_only=only_cached))
        except Exception as error:  # as above
            if only_cached or _lacks_only_the_file(error):
                return None
            raise self._not_served(error) from error

    def lacking(self, what: str) -> PartCoError:
        return super().lacking(what) if self._refusal is None else self._not_served(self._refusal)

    def _not_served(self, error: Exception) -> PartCoError:
        if isinstance(error, GatedRepoError):
            return PartCoError(
                f"{self} is gated. Accept its licence on its Hugging Face page, and log in with "
                "`hf auth login`."
            )
        if isinstance(error, RepositoryNotFoundError):
            return PartCoError(
                f"The backbone {self.name!r} is no path here, and no model on Hugging Face. Check "
                "its spelling. For a private model, log in with `hf auth login`."
            )
        status = _status(error)
        cause = f"HTTP {status}" if status else type(error).__name__
        return PartCoError(
            f"The backbone {self.name!r} is no path here, and Hugging Face did not serve it "
            f"({cause}). Check its spelling and the connection, or give the path of a folder with "
            "the downloaded model."
        )


def _lacks_only_the_file(error: Exception) -> bool:
    """By the status, since a mirror's answer may not say what it is that it lacks."""
    is_not_found = _status(error) == HTTPStatus.NOT_FOUND
    return is_not_found and not isinstance(error, RepositoryNotFoundError)


def _status(error: BaseException | None) -> int | None:
    """Of the answer that led to `error`, if there was one."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return response.status_code
        error = error.__cause__
    return None
