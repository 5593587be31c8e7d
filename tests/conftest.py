import os

# Before torch loads: the test models are tiny, and more threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

pytest_plugins = ["tests.support.real_vllm"]


def pytest_addoption(parser):
    parser.addoption("--real-vllm", action="store_true", help="also run the tests under real vLLM (make test-vllm)")
    parser.addoption("--colab", action="store_true", help="also install over Colab's packages (make test-colab)")
    parser.addoption("--browsers", action="store_true", help="fail if Chromium or Firefox is missing (.ci/run)")
    parser.addoption("--gpu", action="store_true", help="fail if the GPU test finds no GPU (make test-gpu)")
