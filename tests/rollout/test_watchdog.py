"""Which waits count as a stall. The watchdog's clock is its polls, so these tests make them by hand."""

import pytest

from rollgym.concurrency import heartbeat
from rollgym.rollout.faults import watchdog
from rollgym.rollout.plan import Progress


@pytest.fixture
async def dog():
    watching = watchdog.Watchdog(3600)
    watching.close()
    return watching


def episode_in(phase, dog):
    episode = Progress(f"the one in {phase}")
    episode.stopwatch.begin(phase)
    dog.began(episode)
    return episode


def wait(dog, seconds):
    for _ in range(10 * seconds):
        dog._on_the_loop()


async def test_a_long_generation_is_no_stall_but_a_server_that_stays_silent_is(dog, caplog):
    for phase in ("paused", "group", "containers", "model"):
        episode_in(phase, dog)
    wait(dog, 590)
    assert not caplog.text
    wait(dog, 30)
    assert caplog.text.count("the one in") == 1
    assert "the one in model (0 s old) waits for the policy" in caplog.text


async def test_a_model_that_shows_signs_of_life_may_take_any_time(dog, caplog):
    episode_in("model", dog)
    for _ in range(3):
        wait(dog, 400)
        heartbeat.beat()
    assert not caplog.text


async def test_a_hung_tool_is_named_beside_a_working_model_and_a_busy_scheduler(dog, caplog):
    held = [episode_in("paused", dog) for _ in range(3)]
    episode_in("model", dog)
    episode_in("tools", dog)
    for episode in held:
        with episode.stopwatch.during("model"):
            wait(dog, 5)
        heartbeat.beat()
        wait(dog, 5)
    assert caplog.text.count("the one in") == caplog.text.count("the one in tools") == 1


async def test_a_tool_has_its_own_time_after_a_long_generation(dog, caplog):
    episode = episode_in("tools", dog)
    with episode.stopwatch.during("model"):
        wait(dog, 100)
    wait(dog, 15)
    assert not caplog.text


async def test_time_spent_paused_is_not_held_against_the_model(dog, caplog):
    episode = episode_in("paused", dog)
    wait(dog, 700)
    episode.stopwatch.begin("model")
    wait(dog, 100)
    assert not caplog.text


async def test_a_wait_for_a_container_is_a_stall_when_no_one_is_at_work(dog, caplog):
    episode_in("containers", dog)
    wait(dog, 25)
    assert "the one in containers" in caplog.text
