import runpy

import pytest
from aiohttp import web

from rollgym import Unavailable
from tests.support import ROOT, write_rows
from tests.support.serving import serve


@pytest.fixture
def run(monkeypatch, capsys):
    def run(number, *arguments):
        [path] = (ROOT / "examples").glob(f"{number:02}_*.py")
        monkeypatch.setattr("sys.argv", ["", *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


def script(folder, *turns):
    return f"script:{write_rows(folder / 's.jsonl', [{'response': turns}])}"


@pytest.mark.parametrize(
    ("number", "ending"), [(1, "'letter']} 3"), (2, "reward: 1.0"), (4, "tries: 3 reward: 1.0")]
)
def test_an_example_that_needs_no_model(run, number, ending):
    assert run(number).rstrip().endswith(ending)


def test_the_weather_example_calls_its_tool(run, tmp_path):
    out = run(
        3, script(tmp_path, "<weather>Oslo</weather>", "<weather>Skerrin</weather>", "<answer>Foggy</answer>")
    )
    assert out.count("reward 1.0") == 2 and "no station in Oslo" in out and "<result>foggy</result>" in out


def test_the_native_calls_example(run, qwen, tmp_path):
    qwen.source.save_pretrained(tmp_path / "qwen")
    call = '<tool_call>\n{"name": "multiply", "arguments": {"a": 4817, "b": 3209}}\n</tool_call>'
    out = run(5, script(tmp_path, call, "15,457,753"), tmp_path / "qwen")
    assert "<tool_response>\n15457753\n" in out and out.endswith("reward: 1.0\n")


def test_the_web_search_example_reads_results_and_fails_in_an_outage(run, monkeypatch):
    class Api:
        status = 200

        async def handle(self, request):
            hits = [{"title": request.query["q"], "content": "Lima"}, {"title": "No snippet"}]
            return web.json_response({"results": hits}, status=self.status)

    with serve(Api()) as api:
        monkeypatch.setenv("SEARCH_URL", api.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "<result>capital of Peru: Lima\nNo snippet" in run(6)
        api.status = 429
        with pytest.raises(Unavailable):
            run(6)
