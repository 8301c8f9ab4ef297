import random
from statistics import fmean
from types import SimpleNamespace

import pytest

from rollgym.analysis.signal import measure
from tests.support import runs


def episode(task, reward, step=None, split=None, left_out=False, **metrics):
    place = {"source": "", "environment": None, "task_id": task, "group": None, "step": step, "split": split}
    return SimpleNamespace(role_rewards={}, **place, reward=reward, left_out=left_out, metrics=metrics)


def test_flat_groups_are_counted_for_each_choice_of_reward():
    scores = [("a", 0, 0), ("a", 0, 0.2), ("b", 0, 0), ("b", 0, 0), ("b", None, 1), ("c", 1, 1)]
    found = measure(episode(task, reward, prefix=prefix) for task, reward, prefix in scores)
    assert (found.groups, found.lone, found.by_name["reward"].flat, found.by_name["prefix"].flat) == (
        3,
        1,
        1,
        0.5,
    )


def test_an_episode_that_a_shape_masked_gives_its_group_no_gradient():
    group = [episode("a", 1), episode("a", 1), episode("a", 0, left_out=True)]
    assert measure(group).by_name["reward"].flat == 1


def test_all_zero_rewards_have_no_noise_and_no_nan():
    assert measure(episode(task, 0) for task in "aabb").by_name["reward"] == (0, 1, 0)


def test_the_band_holds_most_steps_and_a_trend_does_not_widen_it():
    draws = random.Random(0)
    steps = [[draws.random() for _ in range(8)] for _ in range(500)]

    def noise(slope):
        episodes = (
            episode(n, r + slope * s, s) for s, rewards in enumerate(steps) for n, r in enumerate(rewards)
        )
        return measure(episodes).by_name["reward"].noise(8)

    band = noise(0)
    assert fmean(abs(fmean(rewards) - 0.5) < band for rewards in steps) == pytest.approx(0.95, abs=0.02)
    assert noise(1) == pytest.approx(band)


def test_only_the_baselines_are_left_out_of_the_table(cli, tmp_path):
    metrics = [{"tool/calls": n, "popular/pass@1": 0} for n in range(2)]
    runs.write_run(tmp_path, [runs.episode("a", n, sample=n, metrics=metrics[n]) for n in range(2)])
    _, out, _ = cli("signal", tmp_path)
    assert "tool/calls" in out and "popular/" not in out
