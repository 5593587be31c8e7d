"""How to start an agent that is a program, and the settings of those that we know."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from agentenv_trl.core.errors import SetupError
from agentenv_trl.utils.keywords import did_you_mean

_PLACEHOLDER = re.compile(r"\{(prompt|base_url|anthropic_base_url|api_key|model)\}")
_USUAL_VARIABLES = {
    "OPENAI_BASE_URL": "{base_url}",
    "OPENAI_API_BASE": "{base_url}",
    "OPENAI_API_KEY": "{api_key}",
    "OPENAI_MODEL": "{model}",
    "ANTHROPIC_BASE_URL": "{anthropic_base_url}",
    "ANTHROPIC_API_KEY": "{api_key}",
    "ANTHROPIC_MODEL": "{model}",
    "DO_NOT_TRACK": "1",
}
_A_DAY = 86_400
"""The policy answers a whole batch at once, so no client may give up on it."""
_OPENCODE_WAITS = {"timeout": False, "headerTimeout": False, "chunkTimeout": _A_DAY * 1000}


@dataclass(frozen=True)
class Program:
    """`argv` and `env` may hold `{prompt}`, `{base_url}`, `{anthropic_base_url}`, `{api_key}` and `{model}`.

    Without `{prompt}`, the prompt is the program's standard input.
    """

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    install: str = ""
    """The command that installs it, for the error if it is missing."""

    @property
    def reads_input(self) -> bool:
        return not any("{prompt}" in each for each in (*self.argv, *self.env.values()))

    def filled(self, values: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """Its arguments and variables, filled in one pass: a prompt that says `{api_key}` stays as it is."""

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda found: values[found[1]], text)

        variables = {**_USUAL_VARIABLES, **self.env}
        return [fill(each) for each in self.argv], {name: fill(value) for name, value in variables.items()}


def _each_after(flag: str, *settings: str) -> list[str]:
    return [part for setting in settings for part in (flag, setting)]


PROGRAMS = {
    "mini-swe-agent": Program(
        [
            *("mini", "--yolo", "--exit-immediately", "--cost-limit=0", "--model=openai/{model}", "--task={prompt}"),
            *_each_after("--config", "mini.yaml", f"model.model_kwargs.timeout={_A_DAY}"),
        ],
        {
            "MSWEA_CONFIGURED": "true",
            "MSWEA_SILENT_STARTUP": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        },
        "uv tool install --compile-bytecode mini-swe-agent",
    ),
    "codex": Program(
        [
            # Its own sandbox cannot start inside ours.
            *("codex", "exec", "--dangerously-bypass-approvals-and-sandbox", "--skip-git-repo-check", "--ephemeral"),
            *_each_after(
                "--config",
                'model="{model}"',
                'model_provider="agentenv"',
                'model_providers.agentenv.name="agentenv"',
                'model_providers.agentenv.base_url="{base_url}"',
                'model_providers.agentenv.env_key="OPENAI_API_KEY"',
                'model_providers.agentenv.wire_api="responses"',
                "model_providers.agentenv.request_max_retries=0",
                "model_providers.agentenv.stream_max_retries=0",
                f"model_providers.agentenv.stream_idle_timeout_ms={_A_DAY * 1000}",
                'web_search="disabled"',
                "analytics.enabled=false",
                "feedback.enabled=false",
                'otel.metrics_exporter="none"',
                "check_for_update_on_startup=false",
                "features.plugins=false",
                "features.apps=false",
            ),
            "-",
        ],
        install="npm install -g @openai/codex",
    ),
    "opencode": Program(
        # With a title of its own, it does not ask the policy for one.
        ["opencode", "run", "--title=task"],
        {
            "OPENCODE_CONFIG_CONTENT": json.dumps(
                {
                    "model": "agentenv/{model}",
                    "enabled_providers": ["agentenv"],
                    "provider": {
                        "agentenv": {
                            "npm": "@ai-sdk/openai-compatible",
                            "options": {"baseURL": "{base_url}", "apiKey": "{api_key}", **_OPENCODE_WAITS},
                            "models": {"{model}": {"tool_call": True}},
                        }
                    },
                    "permission": {"*": "allow", "webfetch": "deny", "websearch": "deny", "question": "deny"},
                    "share": "disabled",
                    "snapshot": False,
                }
            ),
            "OPENCODE_PURE": "1",
            "OPENCODE_DISABLE_AUTOCOMPACT": "1",
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        },
        "npm install -g opencode-ai",
    ),
}

ProgramSource = Program | str | Sequence[str | os.PathLike[str]]


def program_of(source: ProgramSource) -> Program:
    if isinstance(source, Program):
        return source
    if isinstance(source, str):
        if source not in PROGRAMS:
            known = f"We have settings for {', '.join(PROGRAMS)}, and none for {source!r:.80}."
            other = 'Give any other program as a list, such as ["my-agent", "--task", "{prompt}"].'
            raise SetupError(f"{known}{did_you_mean(source, PROGRAMS)} {other}")
        return PROGRAMS[source]
    if not (isinstance(source, list | tuple) and source and all(isinstance(x, str | os.PathLike) for x in source)):
        raise SetupError(f'A program is a list of texts, such as ["my-agent", "{{prompt}}"], not {source!r:.80}.')
    return Program([os.fspath(each) for each in source])
