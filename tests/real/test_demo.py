import pytest

pytestmark = pytest.mark.real


def test_the_demo_searches_and_audits_with_a_real_model(cli):
    status, out, _ = cli("demo")
    assert status == 0 and "mask 0 | <information>Doc 1" in out and "mask 1 | <search>" in out
    assert "audit passed: 8 episodes" in out and "recomputed" in out and "unchecked" not in out
