"""Runs a module of the tests as two ranks that meet on loopback."""

import os
import socket
import subprocess
import sys

from tests.support.recipes import ROOT


def run_two_ranks(module, *words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launch, f"--master_port={port}", "-m", module, *words]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | loopback, timeout=280)
