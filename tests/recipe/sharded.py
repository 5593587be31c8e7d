"""Run by `test_several_cards.py` on each of two processes: a run's steps under the real FSDP and DeepSpeed."""

import copy
import gc
import json
import sys
from pathlib import Path

from agentenv_trl import AgentEnv
from agentenv_trl.recipe import Run, configure
from agentenv_trl.worlds.wordle import reduced_tasks
from tests.support.cpu_cards import take_cpus_for_cards, zero
from tests.support.recipes import SMALL

FOLDER = Path(sys.argv[1])
# No game is won in two tokens, so GRPO changes the weights by their decay alone, which the test can work out.
SETTINGS = SMALL | {"max_completion_length": 2, "learning_rate": 0.1, "weight_decay": 1.0}
SETTINGS |= {"use_cpu": False, "gradient_accumulation_steps": 1}
SETTINGS |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 2, "eval_games": 2, "base_games": 2}
SETTINGS |= {"warm_start_steps": 1, "warm_start_batch_size": 1, "model_name_or_path": str(FOLDER / "tiny")}
# The warm start has another batch size and another learning rate than those that a user wrote out for GRPO.
OPTIMIZER = {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": "auto", "torch_adam": True}}
WRITTEN_OUT = {"train_micro_batch_size_per_gpu": 2, "optimizer": OPTIMIZER}


def settings_of(case):
    sharding, _, weights = case.partition("-")
    if sharding == "fsdp":
        chosen = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"} if weights == "all" else {}}
    else:
        chosen = {"deepspeed": zero(int(sharding[-1])) | copy.deepcopy(WRITTEN_OUT)}
    return SETTINGS | chosen | {"use_peft": weights == "lora", "output_dir": str(FOLDER / case)}


def note_wrappers():
    """Returns a list that gets the class around the model, each time that any trainer learns."""
    from transformers import Trainer

    wrappers, step = [], Trainer.training_step

    def noting(self, model, *args, **kwargs):
        wrappers.append(type(model).__name__)
        return step(self, model, *args, **kwargs)

    Trainer.training_step = noting
    return wrappers


if __name__ == "__main__":
    take_cpus_for_cards()
    wrappers = note_wrappers()
    with AgentEnv.local("wordle", reduced_tasks()) as env:
        for case in sys.argv[2:]:
            wrappers.clear()
            gc.freeze()  # A run collects garbage after each step, which would take most of this test's time.
            for steps in (1, 2, 2):  # It trains, it resumes, and it finds that no step is left.
                with Run(env, *configure("test", **settings_of(case) | {"max_steps": steps})) as run:
                    run.evaluate_base()
                    run.warm_start()
                    run.evaluate("before")
                    run.train()
                    run.evaluate("after")
            if run.config.should_save:
                Path(FOLDER, case, "wrappers.json").write_text(json.dumps(wrappers))
