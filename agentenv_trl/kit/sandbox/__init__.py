"""Runs a model's Python and shell commands apart from the trainer. Whatever they do, a call returns a text."""

import contextlib
import os
import posixpath
import shlex
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from agentenv_trl.core.errors import CrashError, SetupError, ToolError, WorldError
from agentenv_trl.core.folder import before_removal, delete_tree
from agentenv_trl.core.janitor import make_workspace
from agentenv_trl.core.signatures import tool
from agentenv_trl.core.world import World
from agentenv_trl.kit.sandbox.images import ImageSource, image_of
from agentenv_trl.kit.sandbox.layout import WORKSPACE, Layout, Mount, python
from agentenv_trl.kit.sandbox.network import forwarding, proxying
from agentenv_trl.kit.sandbox.process import SandboxProcess, start_process
from agentenv_trl.kit.sandbox.transfer import extract, pack, too_large
from agentenv_trl.kit.workspace import StrPath, Workspace
from agentenv_trl.utils.keywords import checked_keywords

Network = bool | Sequence[str]

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MB = 2**20
_COPY_SECONDS = 600
_NOT_FOUND, _FILE_TOO_LARGE = 127, 153
_ENDS_ALL = ("memory", "disk", "sandbox")
_RESTARTED = "[Python was started anew before this call, and its variables are lost.]"
_INTERPRETER = Path(__file__).with_name("interpreter.py").read_text(encoding="utf-8")
# A library that starts a thread for each core would pass the limit on processes.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Limits(BaseModel):
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 10
    memory: Annotated[int, Field(ge=32 * _MB)] = 1024 * _MB
    processes: Annotated[int, Field(ge=2)] = 64
    disk: Annotated[int, Field(ge=2**16)] = 256 * _MB
    max_output: Annotated[int, Field(ge=100)] = 8000


class Output(str):
    """What a call printed, with a last line if it failed. `status` is 0 on success, and `None` if it was cut off."""

    status: int | None
    cut_off: str
    """Why: `timeout`, `memory`, `disk`, `interrupted`, `interpreter` or `sandbox`. Otherwise it is empty."""
    seconds: float
    """The time that counted towards `timeout`, which leaves out waits for a core."""
    files: dict[str, bytes]
    """What `verify` found among its results."""


class Sandbox:
    """It starts at its first call, and ends at `close`, or when its episode's workspace is removed.

    Args:
        workspace: A folder that the code can write to. It sees it as `/workspace`. With an image, it may be `None`.
        image: A folder with a Dockerfile, an image's name, or an unpacked root. The code is root in its own copy.
        env: Variables for every call.
        workdir: Where calls begin, instead of the image's `WORKDIR` or the workspace.
        network: `True` allows HTTP and HTTPS to public hosts. A list names the hosts, with `*` for any part.
        private_hosts: The only hosts that may have a private address. By default, those that `network` names whole.
        read_only: Files and folders of this machine, by the path at which the code sees each.
        isolated: `False` runs the code with your own rights, files and network.
        limits: `timeout` in seconds; `memory`, `disk` and `max_output` in bytes; and `processes`.
    """

    def __init__(
        self,
        workspace: StrPath | None = None,
        *,
        image: ImageSource | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        network: Network = False,
        private_hosts: Sequence[str] | None = None,
        read_only: Mapping[str, StrPath] | None = None,
        isolated: bool = True,
        **limits: Any,
    ) -> None:
        unknown, wrong = (
            "A Sandbox has no limit {name!r}.",
            "The sandbox's `{name}` is wrong: {why}. Sizes are in bytes.",
        )
        self.limits = checked_keywords(Limits, limits, unknown=unknown, wrong=wrong, unknown_error=SetupError)
        folder = None if workspace is None else Path(workspace).resolve()
        if not (image is not None if folder is None else folder.is_dir()):
            raise SetupError(f"A Sandbox needs a folder that exists, such as `self.workspace`, not {workspace}.")
        if not isolated and (image is not None or read_only):
            raise SetupError("With `isolated=False` a Sandbox has no files of its own. Leave out one or the other.")
        self.workspace, self.isolated, self._hosts = folder, isolated, _hosts(network)
        self._private_hosts = None if private_hosts is None else _hosts(private_hosts)
        self.image = None if image is None else image_of(image)
        self._shown = self._workspace_mounts()
        home = self._home = (WORKSPACE if isolated else str(folder)) if self._shown else "/"
        self.workdir = workdir or (self.image and self.image.workdir) or home
        self.env = self._usual_variables(home) | _variables(env)
        self._one_at_a_time = threading.RLock()
        self._process: SandboxProcess | None = None
        self._scratch: Path | None = None
        self._while_running, self._proxy = contextlib.ExitStack(), dict[str, str]()
        self._is_closed = self._was_killed = self._has_started = self._has_used_python = False
        self.show(read_only or {})
        if folder is not None:
            before_removal(folder, self.close)

    def python(self, code: str) -> Output:
        """Run code as a notebook's cell: variables last between calls, and a last expression is printed."""
        self._has_used_python = True
        argv = [python(), "-s"] if self.image is None else ["python3"]
        return self._call(code=code, argv=[*argv, "-u", "-c", _INTERPRETER])

    def bash(self, command: str) -> Output:
        """Run a command in a new shell. What it leaves running in the background runs on during later calls."""
        return self.run(command)

    def run(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        input: str | None = None,
        network: Network | None = None,
    ) -> Output:
        """Run a text in a shell, or a list of arguments without one. The keywords hold for this call alone."""
        return self._call(timeout, env, cwd, network, argv=self._argv(command), input=input)

    def verify(
        self,
        command: str | Sequence[str],
        *,
        files: Mapping[str, StrPath],
        results: str,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        network: Network | None = None,
        programs: Sequence[str] = (),
    ) -> Output:
        """Run hidden tests in the image. Other processes go on, but can neither see nor trace this one.

        It alone sees a copy of each folder in `files`, and an empty folder `results`, whose files are in the output.
        Those paths of `programs` that are `replaced` are put back for it alone, and the output begins with them.
        """
        with self._staging() as staged:
            private = {_inside(path): staged / str(at) for at, path in enumerate([*files, results])}
            for path, source in files.items():
                shutil.copytree(source, private[_inside(path)], symlinks=True)
            (collected := private[_inside(results)]).mkdir(exist_ok=True)
            names = {path: f"{staged.name}/{folder.name}" for path, folder in sorted(private.items())}
            snapshot = {"programs": list(map(_inside, programs)), "workdir": posixpath.normpath(self.workdir)}
            view = {"private": names, "snapshot": snapshot if programs else None}
            output = self._call(timeout, env, cwd, network, argv=self._argv(command), **view)
            output.files = {each.path: each.content or b"" for each in Workspace(collected).collect(content=True)}
            return output

    def replaced(self, programs: Sequence[str]) -> list[str]:
        """Those of these paths that have lost their program, or lead to another than the image's of that name."""
        with self._staging():
            if (paths := self._running().ask("replaced", paths=programs, timeout=_COPY_SECONDS)) is None:
                raise CrashError("the sandbox's files cannot be listed", "sandbox_broken")
            return list(paths)

    def upload(self, source: StrPath, path: str) -> None:
        """Copy a file or a folder to `path` in the image."""
        with self._staging() as staged, open(staged / "archive", "wb") as archive:
            pack(Path(source), _inside(path), archive)
            if (output := self._copy(staged, None)).status != 0:
                raise OSError(f"Cannot copy {source} to {path} in the sandbox. {output}")

    def download(self, path: str, folder: StrPath) -> bool:
        """Copy a file or a folder of the image into `folder`, if it exists. Links that lead out of it are left out."""
        with self._staging() as staged, open(staged / "archive", "w+b") as archive:
            if (output := self._copy(staged, _inside(path))).status == _FILE_TOO_LARGE:
                raise too_large(self.limits.disk)
            if output.status not in (0, _NOT_FOUND):
                raise OSError(f"Cannot copy {path} out of the sandbox. {output}")
            if output.status == 0:
                extract(archive, Path(folder), self.limits.disk)
            return output.status == 0

    def show(self, paths: Mapping[str, StrPath]) -> None:
        """Add to `read_only`, before the sandbox starts."""
        for inside, host in paths.items():
            if self._has_started or not os.path.exists(host):
                why = "since it has started" if self._has_started else "which does not exist"
                raise SetupError(f"A Sandbox cannot show {host}, {why}.")
            self._shown.append(Mount(os.path.abspath(host), _inside(inside)))

    @contextlib.contextmanager
    def forward(self, port: int) -> Iterator[int]:
        """Let the code reach one port of this machine's localhost. This gives the port's number inside."""
        with self._one_at_a_time:
            way = forwarding(self._running().listen(), port) if self.isolated else contextlib.nullcontext(port)
        with way as inside:
            yield inside

    def interrupt(self) -> None:
        """Cut off a call that is running on another thread."""
        if (process := self._process) is not None:
            process.interrupt()

    def end_processes(self) -> None:
        """End all that runs in the background. The files stay."""
        with self._one_at_a_time:
            if self._process is not None and self._process.ask("end") is None:
                self._stop()

    def start(self) -> None:
        """Start it now, which raises a `SetupError` if this machine cannot isolate it."""
        with self._one_at_a_time:
            self._running()

    def close(self) -> None:
        self._is_closed = True
        if (process := self._process) is not None:
            process.kill()  # This also ends a call that is running on another thread.
        with self._one_at_a_time:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _workspace_mounts(self) -> list[Mount]:
        if self.workspace is None:
            return []
        if self.image is None or not os.path.lexists(f"{self.image.root}{WORKSPACE}"):
            return [Mount(str(self.workspace), WORKSPACE, is_writable=True)]
        if any(self.workspace.iterdir()):
            raise SetupError(f"The image has its own {WORKSPACE}, which would hide yours. Use `upload` for your files.")
        return []

    def _usual_variables(self, home: str) -> dict[str, str]:
        if self.image is not None:
            return {"PATH": USUAL_PATH, "HOME": "/root", **_ONE_THREAD, **self.image.env}
        variables = {"PATH": f"{os.path.dirname(python())}:/usr/local/bin:/usr/bin:/bin", "HOME": home, **_ONE_THREAD}
        variables |= {"TMPDIR": "/tmp" if self.isolated else home, "USER": "sandbox", "LANG": "C.UTF-8"}
        return variables | {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1"}

    def _argv(self, command: str | Sequence[str]) -> list[str]:
        if not isinstance(command, str):
            return [os.fspath(each) for each in command]
        folders = self.env["PATH"].split(":")
        has_bash = self.image is None or any(os.path.lexists(f"{self.image.root}{each}/bash") for each in folders)
        return ["bash", "--norc", "-c", command] if has_bash else ["/bin/sh", "-c", command]

    def _running(self) -> SandboxProcess:
        if self._process is not None and self._process.has_ended:  # That is no doing of the next call's.
            self._was_killed = True
            self._stop()
        if self._process is None and not self._is_closed:
            if self._has_started and self.image is not None:  # Its changes and its services may be gone.
                raise CrashError("the sandbox's first process has ended", "sandbox_broken")
            layout = Layout(self._own_folder(), self._shown, self.image.root if self.image else None)
            library, home = shlex.quote(os.path.abspath(os.__file__)), shlex.quote(self._home)
            check = ":" if self.image else f"ls . {library} >/dev/null && test -w {home}"
            trial = {"argv": self._argv(check), "env": self.env, "cwd": self.workdir}
            try:
                self._process = start_process(layout, self.isolated, dict(self.limits), trial)
            except SetupError as error:
                if self._has_started:  # The code may have ruined its workspace, which must not stop a training run.
                    raise CrashError(f"the sandbox cannot start again. {error}", "sandbox_broken") from None
                raise
            self._has_started = True
            self._proxy = self._while_running.enter_context(self._proxying(self._process, self._hosts))
        if self._process is None or self._is_closed:
            raise WorldError("the sandbox is closed", "sandbox_closed")
        return self._process

    def _own_folder(self) -> Path:
        if self._scratch is None:
            self._scratch = Path(make_workspace())
            self._remove_scratch = weakref.finalize(self, delete_tree, self._scratch)
            for name in ("shm", "tmp") if self.image is None else ("shm", "layers"):
                (self._scratch / name).mkdir()
        return self._scratch

    def _stop(self) -> None:
        self._while_running.close()
        if self._process is not None:
            self._process.end()
        self._process = None
        # The code could have left links where the next start mounts. An image has no next start.
        if self._scratch is not None and (self._is_closed or self.image is None):
            self._remove_scratch()
            self._scratch = None

    def _proxying(
        self, process: SandboxProcess, hosts: Sequence[str]
    ) -> contextlib.AbstractContextManager[dict[str, str]]:
        if not (hosts and self.isolated):
            return contextlib.nullcontext({})
        return proxying(process.listen(), hosts, hosts if self._private_hosts is None else self._private_hosts)

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        """A folder that the first process can reach, and the code cannot."""
        if self.image is None:
            raise SetupError("`verify` and `upload` need a Sandbox with an `image`. Without one, use the workspace.")
        with self._one_at_a_time:
            self._running()
            staged = Path(tempfile.mkdtemp(dir=self._own_folder()))
            try:
                yield staged
            finally:
                delete_tree(staged)

    def _copy(self, staged: Path, packing: str | None) -> Output:
        return self._call(_COPY_SECONDS, cwd="/", archive=f"{staged.name}/archive", packing=packing)

    def _call(
        self,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        network: Network | None = None,
        **call: Any,
    ) -> Output:
        seconds = self.limits.timeout if timeout is None else timeout
        with self._one_at_a_time, contextlib.ExitStack() as stack:
            process = self._running()
            proxy = self._proxy if network is None else stack.enter_context(self._proxying(process, _hosts(network)))
            variables, folder = self.env | proxy | _variables(env), posixpath.join(self.workdir, cwd or "")
            if (answer := process.ask("call", timeout=seconds, env=variables, cwd=folder, **call)) is None:
                self._stop()
                answer = {"text": "", "status": None, "problem": "sandbox", "seconds": seconds}
            was_killed, self._was_killed = self._was_killed, False
        status, problem = answer["status"], answer["problem"]
        note = f"[exit status {status}]" * bool(status and "code" not in call)
        if problem:
            ended = " All its processes were ended." * (problem in _ENDS_ALL)
            lost = " Python's variables are lost." * ("code" in call or (bool(ended) and self._has_used_python))
            note = f"[{self._wording(problem, seconds)}{ended}{lost}]"
        restart = _RESTARTED if self._has_used_python and (was_killed or answer.get("restarted")) else ""
        output = Output("\n".join(filter(None, (restart, answer["text"].removesuffix("\n"), note))))
        output.status, output.cut_off, output.seconds, output.files = status, problem, answer["seconds"], {}
        return output

    def _wording(self, problem: str, seconds: float) -> str:
        return {
            "timeout": f"The call took more than {seconds:g} s.",
            "interrupted": "The call was interrupted.",
            "memory": f"The call used more than {self.limits.memory / _MB:g} MB of memory.",
            "disk": f"The call wrote more than the {self.limits.disk / _MB:g} MB that are allowed. Delete some files.",
            "interpreter": "The call ended its interpreter.",
            "sandbox": "The call broke its sandbox.",
        }[problem]


def _hosts(network: Network) -> Sequence[str]:
    if isinstance(network, bool):
        return ["*"] * network
    if not (isinstance(network, list | tuple) and all(isinstance(each, str) for each in network)):
        raise SetupError(f"`network` must be True, False or a list such as ['pypi.org'], not {network!r:.80}.")
    return network


def _variables(env: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str) and name and "=" not in name):
            raise SetupError(f"The variable {name!r} needs a plain name, and a text as its value.")
    return dict(env or {})


def _inside(path: str) -> str:
    if not path.startswith("/") or (plain := posixpath.normpath("/" + path.lstrip("/"))) == "/":
        raise SetupError(f"A path in a sandbox must be absolute and lie below the root, unlike {path!r}.")
    return plain


class SandboxWorld(World):
    """A world with the tools `python` and `bash`. Its keywords are those of `Sandbox`. Add a `score`."""

    lent_files: Mapping[str, str] = {}
    """Those of the program that plays this world, if one does. Its sandbox is shown them."""

    def __init__(self, **sandbox_options: Any) -> None:
        self.sandbox_options = sandbox_options
        self._sandbox: Sandbox | None = None

    @property
    def sandbox(self) -> Sandbox:
        if (sandbox := self._sandbox) is None:
            sandbox = self.sandbox = Sandbox(self.workspace, **self.sandbox_options)
        return sandbox

    @sandbox.setter
    def sandbox(self, sandbox: Sandbox) -> None:
        sandbox.show(self.lent_files)
        self._sandbox = sandbox

    def reset(self, task: Any) -> None:
        self.sandbox.start()

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()

    # The sandbox keeps the time itself, so these deadlines only guard against a broken machine.
    @tool(timeout=3600)
    def python(self, code: str) -> str:
        """Run Python code, and see what it prints. Variables last between calls."""
        return _shown(self.sandbox.python(code))

    @tool(timeout=3600)
    def bash(self, command: str) -> str:
        """Run a shell command in the workspace, and see what it prints."""
        return _shown(self.sandbox.bash(command))


def _shown(output: Output) -> str:
    if output.status is None:
        raise ToolError(output[-900:])
    return str(output) or "(no output)"
