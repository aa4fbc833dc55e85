import re
import shlex
from pathlib import Path

import pytest

import oracle
from blockscale._cli import main
from checkpoint_files import write

ROOT = Path(__file__).parents[2]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [each for each in PAGES if examples(each, "python")], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join(examples(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_the_commands_run(tmp_path, monkeypatch, rng):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    weights = {"layer.weight": oracle.family("normal", (8, 64), rng)}
    write(tmp_path / "my-model" / "model.safetensors", weights, {"model_type": "test"})
    text = "".join(each for page in PAGES for each in examples(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^blockscale (.*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        assert main(shlex.split(command)) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
