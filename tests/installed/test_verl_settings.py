"""What is refused as verl starts, before Ray or any model."""

import sys
from pathlib import Path

import pytest
import torch
import verl
import yaml
from hydra import compose, initialize_config_dir
from verl.experimental.fully_async_policy.detach_utils import prepare_single_generation_data
from verl.utils import device

from rollgym import InputError
from tests.installed.verl_cpu.launch import MANAGER, MODES, ROLLOUT
from tests.installed.verl_in_process import Verl
from tests.installed.verl_setup import configure
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("close_players")
TURNS = f"{ROLLOUT}.multi_turn"
DAPO = "+reward.reward_kwargs.overlong_buffer_cfg"
REFUSED = [
    ("reward.custom_reward_function.path=mine.py", "`shape`"),
    ("custom_reward_function.path=mine.py", "`shape`"),
    ("reward.reward_model.enable=True", "overwrite rollgym's rewards"),
    ("reward.reward_model.enable=True reward.reward_model.enable_resource_pool=True", "`scorer`"),
    ("reward_model.enable=True", "`scorer`"),
    ("reward.reward_manager.name=remote", "`shape`"),
    ("reward.reward_manager.source=importlib reward.reward_manager.module.path=mine.py", "`shape`"),
    ("reward.sandbox_fusion.url=http://127.0.0.1:9", "`code` environment"),
    (
        f"reward.reward_manager.name=dapo {DAPO}.enable=True {DAPO}.len=64 {DAPO}.penalty_factor=0.5 "
        "+reward.reward_kwargs.max_resp_len=200",
        "shape: overlong_penalty(limit=200, buffer=64, penalty=0.5)",
    ),
    (
        "+reward_model.overlong_buffer.enable=True +reward_model.overlong_buffer.len=64",
        "shape: overlong_penalty(limit=256, buffer=64)",
    ),
    (f"{TURNS}.max_assistant_turns=3", "`turns` under `limits`"),
    (f"{TURNS}.max_tool_response_length=1024", "`observation_tokens`"),
    (f"{TURNS}.tool_config_path=tools.yaml", "tools in the environment"),
    (f"{TURNS}.format=gpt-oss", "`calls`"),
    (f"{ROLLOUT}.ignore_eos=True", "end-of-turn token"),
    (" ".join([*MODES["legacy"], "algorithm.filter_groups.enable=True"]), "never reads"),
    (f"algorithm.filter_groups.enable=True algorithm.adv_estimator=grpo {MANAGER}=null", "hooks.Manager"),
    ("trainer.use_v1=False", "LegacyManager"),
    (f"{MANAGER}=null", "rollgym_grpo comes with the manager"),
]


def start(config):
    """The first call of each of verl's entry points. verl has loaded our plug-in by itself."""
    assert "rollgym.trainers.verl.plugin" in sys.modules, "install rollgym again, for its entry point"
    device.auto_set_device(config)


@pytest.mark.parametrize("overrides, advice", REFUSED)
def test_a_setting_that_would_be_ignored_is_refused_with_what_to_use(tmp_path, overrides, advice):
    with pytest.raises(InputError) as refusal:
        start(configure("model", tmp_path, *overrides.split()))
    assert advice in str(refusal.value)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        f"reward.reward_manager.name=dapo {DAPO}.enable=False {TURNS}.enable=True",
        # Some rows are for verl's own loop, which reads the setting.
        f"{ROLLOUT}.agent.default_agent_loop=single_turn_agent reward.custom_reward_function.path=mine.py",
        # This launch has nothing to do with rollgym.
        f"{ROLLOUT}.agent.agent_loop_config_path=null reward.reward_model.enable=True",
    ],
)
def test_other_launches_start(tmp_path, overrides):
    start(configure("model", tmp_path, *overrides.split()))


@pytest.mark.parametrize("overrides", [MODES["legacy"], ["algorithm.adv_estimator=gae"]])
def test_an_environment_that_restarts_is_refused_before_ray_starts(tmp_path, overrides):
    config = configure("model", tmp_path, *overrides)
    start(config)
    entry = {"name": "rollgym", "_target_": "rollgym.trainers.verl.AgentLoop"}
    (tmp_path / "loops.yaml").write_text(yaml.safe_dump([entry | {"env": "tests.installed.told:Agent"}]))
    with pytest.raises(InputError, match="several sequences"):
        start(config)


async def test_the_loop_refuses_too_where_plug_ins_are_turned_off(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="`shape`"):
        await Verl(tiny_model, tmp_path, monkeypatch).fit(["1", "0"], "custom_reward_function.path=mine.py")


def fully_async(*overrides):
    folder = Path(verl.__file__).parent / "experimental/fully_async_policy/config"
    ours = [
        f"{ROLLOUT}.agent.agent_loop_config_path={ROOT}/examples/verl/agent_loops.yaml",
        f"{ROLLOUT}.agent.default_agent_loop=rollgym",
        "hydra.searchpath=[pkg://verl.trainer.config]",
        "algorithm.adv_estimator=grpo",
    ]
    with initialize_config_dir(str(folder), version_base=None):
        return compose("fully_async_ppo_trainer", [*ours, *overrides])


def test_fully_async_main_is_refused_just_where_it_would_pass_rollgym_by():
    def loop_named_for_a_row(config):
        batch = prepare_single_generation_data({"dummy_tensor": torch.zeros(1, 1)}, config)
        return list(batch.non_tensor_batch.get("agent_name", []))

    assert loop_named_for_a_row(fully_async()) == ["single_turn_agent"]
    with pytest.raises(InputError, match=r"none to rollgym.*separate_async"):
        start(fully_async())
    assert loop_named_for_a_row(fully_async(f"{TURNS}.enable=True")) == []
    start(fully_async(f"{TURNS}.enable=True"))
    with pytest.raises(InputError, match="never loads"):
        start(fully_async(f"{TURNS}.enable=True", f"{MANAGER}=rollgym.trainers.verl.hooks.LegacyManager"))
