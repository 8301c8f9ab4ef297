import json

import pytest

#: Where each source of `scenes.mix_rows` is logged, after `rollgym/`.
_PREFIXES = {"nq": "search-r1/", "taco": "code/", "deepmath": "math/", "all": ""}


def check_report_agrees(cli, folder, **logs):
    """`logs` has, for each split, the prefix of our metrics and what the trainer logged at its last step."""
    status, printed, _ = cli("report", folder, "--json")
    assert status == 0
    reported = json.loads(printed)["runs"][0]["last_steps"]
    for split, (prefix, log) in logs.items():
        for source, route in _PREFIXES.items():
            means = reported[f"{split}: {source}"]["figures"]["means"]
            names = [name for name in means if not name.startswith("pass@")]
            assert {"reward", "env_reward"} <= set(names)
            if not route:
                # The log counts 0 calls for a route without tools, where the report has no such metric.
                names.remove("tool_calls")
            for name in names:
                logged = log[f"{prefix}{route}{name}"]
                assert means[name]["mean"] == pytest.approx(logged, abs=1e-6), (split, source, name)
