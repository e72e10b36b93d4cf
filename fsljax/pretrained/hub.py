"""Fetches files from the Hugging Face hub, and reports why one cannot be fetched."""

from pathlib import Path

from fsljax import console
from fsljax.errors import UserError


def fetch_file(name: str, filename: str) -> Path | None:
    """Download a file from a hub repository, unless it is cached.

    Args:
        name: The model's hub name, such as "facebook/dinov2-small". `NAME@REVISION` selects a commit, tag or branch.
        filename: The file's path within the repository.

    Returns:
        The local path, or None if the repository has no such file.

    Raises:
        UserError: If the repository is gated, if it or the revision does not exist, or if the download fails.
    """
    import huggingface_hub
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    # A cached file is used without a request: that is faster, works offline, and keeps labels reproducible.
    cached = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision or None)
    if isinstance(cached, str):
        return Path(cached)
    # The cache also records missing files. Weights are requested again, since a repository may add safetensors later.
    if cached is not None and not filename.endswith(".safetensors"):
        return None
    console.log_info(f"Downloading {filename} of {name}")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision or None))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no revision {revision!r}. Give a commit hash, a tag or a branch.") from error
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is a gated model. Request access on its hub page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{repository} is neither a directory nor a public model on the Hugging Face hub. Check the name; for a "
            "private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client and its transports have no common base class
        cause = error.__cause__ or error
        detail = str(cause).strip().partition("\n")[0]
        raise UserError(
            f"Cannot download {filename} of {name} from the Hugging Face hub ({type(cause).__name__}: "
            f"{detail}). Without access to the hub, put the model's files in a directory and pass its path."
        ) from error
