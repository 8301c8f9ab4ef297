"""The page's section on time, and an episode's phases."""

import pytest

from tests.support.runs import timed

pytestmark = pytest.mark.browser


def test_the_slowest_episode_is_held_and_opens_on_its_phases_with_its_tools_name_as_text(page_of):
    name = "<img src=x onerror=alert(1)>"
    episodes = [timed(n, model=1, tools=2, calls={name: 2}) for n in range(200)]
    episodes[77] = timed(77, model=1, tools=8, paused=0.5, calls={name: 7})
    page = page_of(episodes, flags=["--browse", 1])

    assert page.inner_text("#time h2").startswith(f"This run is bound by the tool '{name}'")
    row = page.locator("#time tbody tr").last.inner_text()
    assert " ".join(row.split()) == f"tools/{name} 66.8% 2.025 2.000 2.000 2.000 7.000"
    page.locator(".slowest button").first.click()
    shown = page.inner_text(".chosen .seconds").replace("\u00a0", " ")
    assert shown == f"total 9.5 s · tools 8 s · tools/{name} 7 s · model 1 s · paused 0.5 s"
    assert not page.locator("img").count()
