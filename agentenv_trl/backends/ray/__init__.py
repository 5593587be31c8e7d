"""`runner="ray"`: worlds run in a pool of Ray actors, where they can use many cores, crash, and be killed."""

from agentenv_trl.extras import require

require("ray", "ray")

from agentenv_trl.backends.ray.backend import RayBackend  # noqa: E402

__all__ = ["RayBackend"]
