"""The docs' `sh` and `python` blocks run, page by page, with tiny backbones standing in for the real ones."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from finetune import cli
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A folder of the same name comes before the Hub.
STAND_INS = {
    "microsoft/deberta-v3-base": "deberta-v3",
    "microsoft/deberta-v3-large": "deberta-v3",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "FacebookAI/roberta-base": "roberta",
    "Qwen/Qwen3-0.6B-Base": "qwen3",
}
# bash does the quoting, and hands each `finetune` command back to this process, which has its imports already.
PRELUDE = r"""set -e
finetune() { printf '%s\037' "$@"; echo; read -r status; return "$status"; }
"""


def run_shell(script):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-c", PRELUDE + script], **pipes) as shell:
        for line in shell.stdout:
            if line.endswith("\037\n"):
                print(cli.main(line.split("\037")[:-1]), file=shell.stdin, flush=True)
    assert shell.returncode == 0, script


@pytest.mark.parametrize("page", [each for each in PAGES if BLOCK.search(each.read_text())], ids=lambda page: page.name)
def test_the_commands_run(page, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, family in STAND_INS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(backbone(family))
    Path("demo").symlink_to(ROOT / "demo")
    names = {"id": "text_id", "text": "full_text", "topic": "prompt", "score": "cohesion", "size": "syntax"}
    tiny.labelled(15, longest=40).rename(columns=names).to_csv("train.csv", index=False)
    for seed, name in enumerate(("test.csv", "new.csv"), 1):
        tiny.labelled(4, seed).rename(columns=names)[["text_id", "full_text", "prompt", "other"]].to_csv(
            name, index=False
        )
    holdout = tiny.labelled(12, seed=3).rename(columns=names)
    holdout.assign(gender=["F", "M"] * 6, r1=holdout["grade"], r2=holdout["grade"][::-1].array).to_csv("holdout.csv")

    variables = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            run_shell(code)
        else:
            exec(code, variables)
    assert list(tmp_path.glob("runs/**/metrics.json"))


def test_the_first_page_follows_the_demo():
    def settings(path):
        command = re.search(r"finetune train (.*?out=\S+)", (ROOT / path).read_text(), re.DOTALL)
        return [word for word in command[1].split() if "=" in word]

    assert settings("docs/first-run.md") == settings("scripts/demo")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
