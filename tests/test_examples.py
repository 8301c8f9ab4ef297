import runpy

from tests.support import ROOT, write_rows


def test_the_weather_example_calls_its_tool(tmp_path, monkeypatch, capsys):
    turns = ["<weather>Oslo</weather>", "<weather>Skerrin</weather>", "<answer>Foggy</answer>"]
    monkeypatch.setattr("sys.argv", ["", f"script:{write_rows(tmp_path / 's.jsonl', [{'response': turns}])}"])
    runpy.run_path(str(ROOT / "examples/01_weather.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.count("reward 1.0") == 2 and "no station in Oslo" in out and "<result>foggy</result>" in out
