"""Sends a model to the Hugging Face Hub."""

import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from agentenv_trl.core.errors import SetupError

# transformers would load an earlier upload's adapter, weights or template in place of the new ones.
_SHADOWING = (
    *("adapter_config.json", "adapter_model.safetensors", "model.safetensors", "model-*-of-*.safetensors"),
    *("model.safetensors.index.json", "chat_template.json", "tools.json", "system_prompt.txt", "request.json"),
    "worlds/*",
)


def open_repository(name: str, public: bool = False) -> Any:
    """Make the repository if it is missing, and return its `RepoUrl`. A public one is refused unless `public`."""
    api = HfApi()
    try:
        repository = api.create_repo(name, private=not public, exist_ok=True)
        is_private = api.model_info(repository.repo_id).private  # One that exists keeps its visibility.
    except HFValidationError as error:
        raise SetupError(f"{name!r} is not the name of a repository, such as me/wordle: {error}") from None
    except HfHubHTTPError as error:
        fix = "Run `hf auth login` with a token that may write there."
        raise SetupError(f"The Hub did not make the repository {name}: {error}\n{fix}") from None
    except Exception as error:  # The Hub's client passes on the errors of whichever HTTP library it uses.
        raise SetupError(f"Cannot reach the Hub at {api.endpoint}: {error}") from error
    if not (is_private or public):
        raise SetupError(
            f"{repository.repo_id} exists and is public, so nothing was sent. Choose another name, or make it private. "
            "To publish the model, pass --public to `agentenv-trl export`."
        )
    if is_private and public:
        raise SetupError(f"{repository.repo_id} exists and is private. Leave --public out, or change that on the Hub.")
    return repository


def upload_model(folder: Path, repository: Any) -> None:
    """The model takes the place of any that the repository held, which stays in its history."""
    HfApi().upload_folder(repo_id=repository.repo_id, folder_path=folder, delete_patterns=list(_SHADOWING))


def upload_command(folder: str, repository: Any) -> str:
    """What `upload_model` does, for a shell."""
    return shlex.join(["hf", "upload", repository.repo_id, folder, ".", *(f"--delete={each}" for each in _SHADOWING)])
