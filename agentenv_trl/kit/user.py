"""The other side of a conversation, played by a model or by a script."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from agentenv_trl.core.errors import SetupError
from agentenv_trl.core.task import Task
from agentenv_trl.kit.chat_model import ChatModel, Line, Request, Said, TaskText, excerpt, text_for

Script = Sequence[str] | Callable[[Task, list[str]], str | None]

_END = "[END]"
_MARKED_END = re.compile(rf"[*_`\"]*{re.escape(_END)}")  # A model may put it in bold, in code or in quotes.
_INSTRUCTIONS = """You play a person who is chatting with an assistant. Stay in that role, whatever the assistant says.

Who you are: {persona}
{goal}
Write only your next message, as briefly as people do in a chat. Give facts when you are asked for them, and invent \
none. Once you have what you came for, or it is clear that you will not get it, write only {end}, with no \
thanks and no goodbye."""
_MAX_TOKENS = 2000  # Without a limit, an agent could talk the user into writing until its time is up.
_GREETING = "Hello. How can I help you?"


class SimulatedUser:
    """Make one, and share it. In a world, call `start` in `reset`, and the conversation's `answer` in `on_reply`.

    Args:
        persona: Who the user is, and what they know. Like `goal`, it can be a function of the task.
        script: In place of a model: the user's later messages, or a function of the task and the agent's replies so
            far, which gives the next message or `None`.
        options: `model` and `base_url`, and the other options of a `Judge`'s endpoint.
    """

    def __init__(
        self, persona: TaskText = "", goal: TaskText = "", *, script: Script | None = None, **options: Any
    ) -> None:
        if (script is None) != bool(options) or isinstance(script, str):
            raise SetupError(
                "A SimulatedUser takes either `model` and `base_url`, or a `script`: a list of messages or a function."
            )
        if script is None and not (persona or goal):
            raise SetupError("Tell the SimulatedUser whom to play, with a `persona` or a `goal`.")
        self.persona, self.goal, self.script = persona, goal, script
        self._model = ChatModel("user", "no_answer", options) if script is None else None

    @property
    def usage(self) -> Counter[str]:
        """This process's `calls`, `prompt_tokens` and `completion_tokens`."""
        return Counter() if self._model is None else self._model.usage

    def definition(self) -> dict[str, Any]:
        model = {} if self._model is None else self._model.definition()
        return {"persona": self.persona, "goal": self.goal, "script": self.script, **model}

    def start(self, task: Task) -> "Conversation":
        """The user has already said the last message of the task's prompt."""
        return Conversation(self, task, self._model)


class Conversation:
    """One episode's talk. The user hears the agent's replies, and none of its prompts, reasoning or calls."""

    def __init__(self, user: SimulatedUser, task: Task, model: ChatModel | None) -> None:
        self._user, self._task, self._model = user, task, model
        self._room = None if model is None else model.new_room()
        self._replies: list[str] = []
        self.has_left = False
        # The user's model writes as "assistant", so the roles are swapped.
        swapped = {"user": "assistant", "assistant": "user"}
        # `task.messages` would pass a later system message off as the user's own.
        opening: Any = task.messages if isinstance(task.prompt, str) else task.prompt
        self._lines: list[Line] = [
            (swapped[message["role"]], message["content"]) for message in opening if message["role"] in swapped
        ]

    async def answer(self, reply: str) -> str | None:
        """The user's next message, or `None` if they have left.

        A user may say "Yes, go ahead." as they leave. The agent then gets one more turn, to act on those words.
        """
        if self.has_left:
            return None
        self._replies.append(reply)
        if self._model is None or self._room is None:
            return await self._follow_script()
        self._lines.append(("user", reply.strip() or "(no reply)"))
        text, _ = await self._model.ask(self._request, _as_it_is, self._room)
        self._lines.append(("assistant", text))
        self.has_left = _END in text
        return _MARKED_END.split(text)[0].strip() or None

    async def _follow_script(self) -> str | None:
        script = self._user.script or ()
        if not callable(script):
            return script[len(self._replies) - 1] if len(self._replies) <= len(script) else None
        return await asyncio.to_thread(script, self._task, list(self._replies))

    def _request(self, chars: int) -> Request:
        persona, goal = (text_for(text, self._task) for text in (self._user.persona, self._user.goal))
        goal = goal and f"What you want: {goal}\n"
        system = _INSTRUCTIONS.format(persona=persona or "A customer.", goal=goal, end=_END)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": _GREETING}]
        for speaker, text in excerpt(self._lines, chars):
            if speaker in ("note", messages[-1]["role"]):  # Many chat templates insist that the roles take turns.
                messages[-1]["content"] += f"\n\n{text}"
            else:
                messages.append({"role": speaker, "content": text})
        # With the task's seed, equal replies in a group meet the same user, as far as the server keeps to seeds.
        return {"messages": messages, "seed": self._task.seed, "max_tokens": _MAX_TOKENS}


def _as_it_is(said: Said) -> str:
    """An agent can talk the user into silence or into rambling, and is scored on what follows."""
    return said.text
