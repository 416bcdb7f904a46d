import re
from pathlib import Path

MANUAL = (Path(__file__).parents[3] / "docs" / "api.md").read_text()


def test_the_examples_work(base_url, capsys):
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.S):
        exec(example.replace("http://127.0.0.1:7702", base_url), {})
    assert capsys.readouterr().out == "The capital of France is Paris.\n" * 4
