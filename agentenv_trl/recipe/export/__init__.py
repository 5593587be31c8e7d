"""Writes a run's model as one folder, which a server can load with nothing else."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoTokenizer, GenerationConfig

from agentenv_trl.chat.for_servers import standalone_template, vllm_flags
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.core.errors import SetupError
from agentenv_trl.inspect.terminal import printable
from agentenv_trl.recipe.export.card import model_card
from agentenv_trl.recipe.export.merging import dtype_of, load_merged
from agentenv_trl.recipe.export.prompts import REQUEST, TOOLS, prompt_files
from agentenv_trl.recipe.export.weights import Weights, find_weights, moved_base
from agentenv_trl.recipe.hub import open_repository, upload_command, upload_model
from agentenv_trl.recipe.policy import copy_processor
from agentenv_trl.runs.as_trained import as_trained, keep_as_trained
from agentenv_trl.runs.summaries import identity_in
from agentenv_trl.runs.trace_reader import read_traces, trace_files

_DTYPES = ("bfloat16", "float16", "float32")
_CURL = "curl localhost:8000/v1/chat/completions -H 'Content-Type: application/json' -d"
_UNCHECKED_BASE = "The adapter was merged into a base that could not be checked against the one that it was trained on."
# A server fills in what the file leaves out from its own defaults, such as transformers' `top_k` of 50.
_PLAIN_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}


def export_run(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    base: str | None = None,
    traces: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write the model of a run, or of one of its checkpoints, to `output`, and print how to serve it.

    Args:
        output: A folder that is new or empty. It appears whole or not at all.
        dtype: By default, that in which the run played. An adapter that was played unmerged leaves in float32 if
            that dtype would lose over a tenth of it.
        base: Where an adapter's base model is, if it has moved.
        traces: A folder of traces to take the tools and the prompt from, in place of the run's.
        push: A repository on the Hub that also gets the model. It is private unless `public`.
    """
    if dtype not in (None, *_DTYPES):
        raise SetupError(f"--dtype is one of {', '.join(_DTYPES)}, not {dtype!r}.")
    if public and not push:
        raise SetupError("--public is for the repository of --push. Name one, or leave --public out.")
    weights, output = find_weights(run), Path(output)
    _check_free(output)
    (base, is_own_base), (files, notes) = moved_base(weights, base), _prompts(weights, traces)
    repository = open_repository(push, public) if push else None  # A missing login shows before the slow part.
    settings = as_trained(weights.folder)
    template_settings = settings.get("chat_template_kwargs", {})
    print(f"Exporting {weights.folder}, from {f'step {weights.step}' if weights.step else 'before GRPO'}", flush=True)
    model, doubts = load_merged(weights, base, dtype, trust_remote_code)
    doubts += [_UNCHECKED_BASE] * (not is_own_base)
    notes += [
        f"These may not be the weights that the run played, so the card claims no figures. {each}" for each in doubts
    ]
    with _appearing_whole(output) as draft:
        renderer = _save_tokenizer(weights, model.config, template_settings, trust_remote_code, draft)
        _save_model(model, renderer, settings, draft)
        keep_as_trained(weights.folder, draft)
        for path, text in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        flags = vllm_flags(renderer, template_settings)
        # vLLM rounds float32 to 16 bits unless it is told not to. If the run played with it, it did so there too.
        flags += ["--dtype", "float32"] * (dtype_of(model) == "float32" and bool(dtype or not weights.played_with.vllm))
        name, serving = push or output.resolve().name, _serve_commands(".", flags, trust_remote_code)
        recorded = weights.summary["settings"] | settings
        model_card(name, weights, recorded, files, serving, renderer.vision.can_see, doubts).save(draft / "README.md")
    place = f"./{output}" if str(output).startswith("-") else str(output)
    lines = [*notes, f"Wrote {output}, in {dtype_of(model)}. Serve it with one of:"]
    lines += [f"  {command}" for command in _serve_commands(place, flags, trust_remote_code).splitlines()]
    if Path(REQUEST) in files:
        request = shlex.quote(f"@{output / REQUEST}")
        lines += ["Then try it:", f"  {_CURL} {request}"]
    print(printable("\n".join(lines)), flush=True)
    if repository:
        _push(place, repository)
        print(f"Uploaded to {repository}, which is {'public' if public else 'private'}.")
    return output


def _check_free(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SetupError(f"{output} exists and is not an empty folder. Choose another --output, or remove it.")
    if output.resolve() == Path.cwd() or os.path.ismount(output.resolve()):  # Neither can be replaced by a rename.
        raise SetupError(f"The export makes its own folder. Name one inside this, such as {output / 'model'}.")


@contextlib.contextmanager
def _appearing_whole(output: Path) -> Iterator[Path]:
    """A draft beside `output`, which takes its place at the end. A rename never replaces a folder that has files."""
    target = output.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as beside:
            (draft := Path(beside, target.name)).mkdir()  # The temporary folder itself is closed to other users.
            yield draft
            draft.rename(target)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot write {output}, so nothing was exported: {error}") from error


def _prompts(weights: Weights, traces: str | os.PathLike[str] | None) -> tuple[dict[Path, str], list[str]]:
    def how_to_play(split: str) -> str:
        play = ["agentenv-trl", "eval", "SOURCE", "--model", str(weights.folder), "--split", split, "--limit", "8"]
        return f"Play a few with `{shlex.join(play)} --output DIR`, and pass --traces DIR."

    played = read_traces(traces or weights.run) if traces or trace_files(weights.run) else []
    files, notes = prompt_files(played, weights.training_split, how_to_play)
    split = weights.training_split(next(iter(identity_in(weights.summary).worlds), ""))
    return files, notes if files or notes else [
        f"There is no {TOOLS}, since the run has no traces. {how_to_play(split)}"
    ]


def _save_tokenizer(
    weights: Weights, config: Any, settings: Mapping[str, Any], trusted: bool, folder: Path
) -> Renderer:
    """Save it with training's template and parser, and with the processor of a vision model."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(weights.folder, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load the tokenizer in {weights.folder}: {error}") from error
    has_processor = hasattr(config, "vision_config")
    if has_processor:  # A checkpoint does not have the processor's files.
        folders = filter(os.path.isdir, map(str, (weights.run, weights.run / "warm_start", weights.started_from)))
        origins = filter(None, (*folders, config.name_or_path, weights.name_on_the_hub))
        has_processor = any(copy_processor(origin, folder) for origin in origins)
    config.name_or_path = str(folder)  # The renderer loads the processor from there.
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    renderer = Renderer(tokenizer, settings, parses_calls=False, model_config=config)
    own, tokenizer.chat_template = tokenizer.chat_template, standalone_template(renderer, settings, has_processor)
    tokenizer.save_pretrained(folder)
    tokenizer.chat_template = own
    return renderer


def _save_model(model: Any, renderer: Renderer, settings: Mapping[str, Any], folder: Path) -> None:
    """The model's own defaults for sampling give way to those of training, and its turns end where they did there."""
    own = model.generation_config
    renderer.add_end_ids(own.eos_token_id)
    model.generation_config = GenerationConfig(
        bos_token_id=own.bos_token_id,
        pad_token_id=renderer.tokenizer.pad_token_id,
        eos_token_id=sorted(renderer.turns.end_ids),
        suppress_tokens=own.suppress_tokens,
    )
    model.config.get_text_config().use_cache = True  # The trainer turns it off.
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # These come closed to other users, such as a server's.
        shutil.copymode(folder / "config.json", file)
    # `save_pretrained` would refuse a temperature of 0, which is all that vLLM knows greedy decoding by.
    sampling = {name: settings.get(name, plain) for name, plain in _PLAIN_SAMPLING.items()}
    vars(model.generation_config).update(sampling, do_sample=sampling["temperature"] > 0)
    model.generation_config.to_json_file(folder / "generation_config.json")


def _serve_commands(model: str, flags: list[str], trust_remote_code: bool) -> str:
    """vLLM would listen on every address, with no key."""
    trust = ["--trust-remote-code"] * trust_remote_code
    anywhere = shlex.join(["transformers", "serve", model, *trust])
    return f"{anywhere}\n{shlex.join(['vllm', 'serve', model, '--host', '127.0.0.1', *flags, *trust])}"


def _push(output: str, repository: Any) -> None:
    try:
        upload_model(Path(output), repository)
    except Exception as error:
        again = upload_command(output, repository)
        raise SetupError(f"{output} is complete, but its upload failed: {error}\nTo try again, run: {again}") from error
