"""What is refused as verl starts, before Ray or any model."""

import sys
from pathlib import Path

import pytest
import verl
import yaml
from hydra import compose, initialize_config_dir
from verl.utils import device

from rollgym import InputError
from tests.installed.verl_cpu.launch import MANAGER, MODES, ROLLOUT
from tests.installed.verl_in_process import Verl
from tests.installed.verl_setup import configure
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("close_players")
TURNS = f"{ROLLOUT}.multi_turn"
HOOKS = "rollgym.trainers.verl.hooks"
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
    ("trainer.use_v1=False", f"Add {MANAGER}={HOOKS}.LegacyManager"),
    (f"{MANAGER}=null", f"Add {MANAGER}={HOOKS}.Manager"),
    (f"{MANAGER}=null algorithm.adv_estimator=gae", f"Add {MANAGER}={HOOKS}.Manager"),
    (f"{MANAGER}={HOOKS}.LegacyManager", f"Add {MANAGER}={HOOKS}.Manager"),
    (f"{MANAGER}=verl.trainer.ppo.v1.agent_loop_tq.AgentLoopManagerTQ", f"Add {MANAGER}={HOOKS}.Manager"),
    *(
        (f"algorithm.adv_estimator={estimator}", "Add algorithm.adv_estimator=rollgym_grpo")
        for estimator in ("grpo", "grpo_vectorized", "remax")
    ),
    ("algorithm.adv_estimator=gae algorithm.use_pf_ppo=True", "Add algorithm.use_pf_ppo=False"),
    (
        f"{ROLLOUT}.agent.agent_loop_config_path=null reward.reward_manager.name=rate_limited "
        "reward.custom_reward_function.path=pkg://rollgym.trainers.verl",
        "Add reward.reward_manager.name=naive",
    ),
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
        # Any name of our manager will do, and so will a subclass.
        f"{MANAGER}=rollgym.trainers.verl.v1.Manager algorithm.adv_estimator=rloo",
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


def experimental(package, name, *overrides):
    folder = Path(verl.__file__).parent / "experimental" / package / "config"
    ours = [
        f"{ROLLOUT}.agent.agent_loop_config_path={ROOT}/examples/verl/agent_loops.yaml",
        f"{ROLLOUT}.agent.default_agent_loop=rollgym",
        "hydra.searchpath=[pkg://verl.trainer.config]",
        *("algorithm.adv_estimator=rollgym_grpo", f"{ROLLOUT}.n=4"),
    ]
    with initialize_config_dir(str(folder), version_base=None):
        return compose(name, [*ours, *overrides])


def test_fully_async_main_is_refused_since_it_loads_no_manager():
    config = experimental("fully_async_policy", "fully_async_ppo_trainer", f"{TURNS}.enable=True")
    with pytest.raises(InputError, match=r"never loads.*separate_async"):
        start(config)


def test_one_step_off_policy_starts_with_the_line_that_its_refusal_gives():
    trainer = "one_step_off_policy", "one_step_off_ppo_trainer"
    with pytest.raises(InputError, match="LegacyManager") as refusal:
        start(experimental(*trainer))
    start(experimental(*trainer, str(refusal.value).split()[-1]))
