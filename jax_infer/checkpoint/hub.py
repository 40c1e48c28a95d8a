"""Files from the Hugging Face hub, or from its cache when the hub is out of reach."""

import contextlib
import functools
import glob
import logging
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from jax_infer.progress import Bar

NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def download(name: str, revision: str | None, files: list[str], *, progress: bool) -> Path:
    """The cache's folder for a revision, with those of the files that the revision has."""
    snapshot = functools.partial(
        huggingface_hub.snapshot_download,
        name,
        revision=revision,
        allow_patterns=[glob.escape(file) for file in files],
        tqdm_class=_OnTerminal if progress else _Hidden,
    )
    try:
        folder = snapshot()
    except GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model that you can see on the hub"
        ) from error
    except RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r} on the hub") from error
    except Exception as error:  # the hub's versions raise from different HTTP libraries
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        cached = getattr(error, "snapshot_path", None)  # offline, with only some of the files
        # Given a commit, some versions never look in their cache.
        with contextlib.suppress(OSError, ValueError):
            cached = cached or snapshot(local_files_only=True)
        if cached:
            logging.getLogger("jax_infer").warning("%s: using what is cached. %s", name, cause)
            return Path(cached)
        wanted = "it" if revision is None else f"its revision {revision!r}"
        raise FileNotFoundError(
            f"{name!r} is not a folder, and the hub did not deliver {wanted}: {cause}"
        ) from error
    return Path(folder)


class _Hidden(Bar):
    hidden: bool | None = True

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub's own addition to tqdm
        options["disable"] = self.hidden
        super().__init__(*args, **options)


class _OnTerminal(_Hidden):
    hidden = None
