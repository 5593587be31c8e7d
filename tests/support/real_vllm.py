"""Fixtures for tests under real vLLM, on a GPU or on vLLM's CPU build. They skip without `--real-vllm`.

    def test_colocated(real_vllm): ...
    def test_server_mode(real_vllm_server): url = real_vllm_server(model_folder)

TRL sends weights to a server through NCCL, which needs CUDA. On a CPU that transport alone is swapped for a named pipe.
TRL's client, the server's endpoints and vLLM's reloading of weights are the real ones.
"""

import contextlib
import functools
import importlib.metadata
import os
import pickle
import signal
import socket
import subprocess
import threading
from unittest import mock

import pytest

from tests.support.recipes import ROOT

CPU_BUILD = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_AOT_COMPILE": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
LOCAL_ONLY = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
WEIGHT_PIPE = "TEST_WEIGHT_PIPE"


def gpus():
    import torch  # every test session loads these fixtures, and most need no torch

    return torch.cuda.device_count()


def leave_unpacked(layer, *args, **kwargs):
    """The CPU build packs its weights, after which they cannot be synced."""
    from torch.nn.functional import linear

    layer.cpu_linear = linear


@pytest.fixture
def vllm_as_installed(request, monkeypatch):
    """Colocated vLLM as a user gets it. Only what the CPU build cannot do is changed, and only on a CPU."""
    if not request.config.getoption("--real-vllm"):
        pytest.skip("needs --real-vllm")
    # All of the environment is restored: TRL sets RANK and the like for vLLM, which later tests would inherit.
    with mock.patch.dict(os.environ, LOCAL_ONLY | ({} if gpus() else CPU_BUILD)):
        from trl.generation import vllm_generation
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.model_executor.layers import utils

        if not gpus():
            monkeypatch.setattr(vllm_generation, "LLM", functools.partial(vllm_generation.LLM, enforce_eager=True))
            monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", leave_unpacked)
        yield
        cleanup_dist_env_and_memory()


@pytest.fixture
def real_vllm(vllm_as_installed, monkeypatch):
    """Colocated vLLM in float32: the noise of 16 bits could hide a log-probability that is out of place."""
    from trl.generation import vllm_generation

    engine = functools.partial(vllm_generation.LLM, enforce_eager=True, dtype="float32")
    monkeypatch.setattr(vllm_generation, "LLM", engine)


@pytest.fixture
def real_vllm_server(vllm_as_installed, monkeypatch, tmp_path):
    """A function that starts `vllm serve` for a model's folder, on loopback and in float32, and returns its URL."""
    from trl.scripts.vllm_serve import ScriptArguments, build_command

    if gpus() == 1:
        pytest.skip("NCCL needs one GPU for the trainer and another for the server")
    environment = {**os.environ, "VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)}
    if gpus():
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    else:
        environment[WEIGHT_PIPE] = _send_weights_through(tmp_path / "weights.pipe", monkeypatch)
        environment["PYTHONPATH"] += os.pathsep + _metadata_named_vllm(tmp_path / "metadata")

    def start(model, max_model_len=2048):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        arguments = ScriptArguments(
            str(model), host="127.0.0.1", port=port, dtype="float32", enforce_eager=True, max_model_len=max_model_len
        )
        command = build_command(arguments, [] if gpus() else ["--worker-cls", "tests.support.vllm_worker.PipeWorker"])
        servers.enter_context(_running(command, environment))
        return f"http://127.0.0.1:{port}"

    with contextlib.ExitStack() as servers:
        yield start


@contextlib.contextmanager
def _running(command, environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    server = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
    try:
        for line in server.stdout:
            print(line, end="")
            if "Application startup complete" in line:
                break
        else:
            pytest.fail("The vLLM server did not start. Its output is above.")
        threading.Thread(target=lambda: [print(line, end="") for line in server.stdout], daemon=True).start()
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # its engine is a child process
        server.wait()


def _metadata_named_vllm(folder):
    """`vllm serve` looks up its own version under that name, and the CPU build is called `vllm-cpu`."""
    (folder / "vllm.dist-info").mkdir(parents=True)
    (folder / "vllm.dist-info/METADATA").write_text(
        f"Name: vllm\nVersion: {importlib.metadata.version('vllm-cpu')}+cpu"
    )
    return str(folder)


def _send_weights_through(pipe, monkeypatch):
    """The trainer's end. The server's is in `vllm_worker.py`."""
    from trl.generation import vllm_client

    def send(iterator, **nccl):
        pipe.write_bytes(pickle.dumps([tensor.detach().clone() for _, tensor in iterator]))

    os.mkfifo(pipe)
    connect = vllm_client.VLLMClient.init_communicator
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda self, device: connect(self, "cuda"))
    monkeypatch.setattr(vllm_client, "open_trainer_endpoint", lambda info: None)
    monkeypatch.setattr(vllm_client, "packed_nccl_broadcast_producer", send)
    return str(pipe)
