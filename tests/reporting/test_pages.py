import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune.errors import UserError
from tests import tiny

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TEXT = '</p><script>document.title = "broken"</script><img src=x.png> &amp; {{ 1 + 1 }}\n<!--'
ID = '"><b id="planted">1</b>'
TARGET = '<i id="planted">score</i>"'
GROUP = '</table><u id="planted">'


needs_browser = pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")


@contextmanager
def opened(file):
    """On a phone's screen. It must load nothing, hold none of the planted markup, and fit."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 420, "height": 800})
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(file.absolute().as_uri())
        assert (len(requests), complaints) == (1, [])
        assert page.locator("script, img, em, #planted").count() == 0
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


@needs_browser
def test_a_browser_shows_every_part_offline_and_markup_as_text(make_run):
    table = tiny.table(80).rename(columns={"score": TARGET})
    table.loc[0, ["id", "text"]] = ID, TEXT
    table.loc[1, "text"] = "x" * 9000
    table["topic"] = table["topic"].replace("topic 0", GROUP)
    for seed, name in enumerate(["<em>a", "b"]):
        errors = np.random.default_rng(seed).normal(0, [0.1, 1000], (80, 2))
        errors[:2, 0] = 2, 1
        make_run(name, table, errors, "cv.group=topic", "cv.folds=4", f"seed={seed}", targets=[TARGET, "size"])
    finetune.blend("runs/*", out="runs/blend", method="mean")
    report = finetune.report("runs/*", by="topic", output="pages/report.html")

    with opened(report) as page:
        assert page.title() == "Report on 3 runs"
        assert page.locator("#worst .id").first.inner_text() == ID
        assert page.locator("#worst .text").first.inner_text() == TEXT
        assert page.locator("#predicted figcaption").all_inner_texts() == [TARGET, "size"]
        assert GROUP in page.locator("#groups th").all_inner_texts()
        assert page.locator("#ranking tbody th").all_inner_texts()[0] == "blend"
        assert page.locator("#weights td").all_inner_texts() == ["0.5000"] * 2
        assert page.locator("#curves figure .line").count() == 8

        links = [link.get_attribute("href") for link in page.locator("nav a").all()]
        assert len(links) == 14 and all(page.locator(link).is_visible() for link in links)
        page.locator("#worst summary").first.click()
        assert page.get_by_text("And 3,000 more characters.").is_visible()
        assert (
            GROUP in page.locator("#slices th").all_inner_texts() and ID in page.locator("#doubts th").all_inner_texts()
        )


@needs_browser
def test_a_browser_shows_an_evaluation_and_reasons_with_markup_as_text(backbone, tmp_path):
    rows = (
        tiny.table(70).rename(columns={"score": TARGET, "topic": GROUP}).assign(**{"size_1": 1.0, "size_2": range(70)})
    )
    rows.loc[[0, 69], "id"] = ID + "!", ID
    rows.loc[69, ["text", TARGET, GROUP]] = f"clear essay. {TEXT}".replace("\n", "\r\n"), 99, GROUP
    run = finetune.probe(
        rows[:40], "text", [TARGET, "size"], id="id", out=tmp_path / "<em>", **{"model.backbone": backbone()}
    )
    finetune.evaluate(run, rows, by=GROUP, raters=["size_1", "size_2"], output=tmp_path / "evaluation.html")
    with opened(tmp_path / "evaluation.html") as page:
        assert page.title() == "Evaluation of <em>" and page.locator("#trained li").first.inner_text() == ID + "!"
        assert (
            page.locator("#worst .id").first.inner_text() == ID
            and page.locator("#slices h3").inner_text() == f"By {GROUP}"
        )
        links = [link.get_attribute("href") for link in page.locator("nav a").all()]
        assert len(links) == 7 and all(page.locator(link).is_visible() for link in links)

    effects = run.explain(rows[-1:])
    with opened(finetune.explain(run, rows[-1:], keep=GROUP, output=tmp_path / "reasons.html")) as page:
        assert page.locator("article mark").all_inner_texts() == ["clear essay.", TEXT]
        shades = []
        for place, name in enumerate([TARGET, "size"]):
            page.locator("input").nth(place).check()
            shown = [float(each.replace(",", "")) for each in page.locator("article small:visible").all_inner_texts()]
            assert shown == pytest.approx(effects[name].tolist(), abs=0.01 * effects[name].abs().max())
            shades.append(
                page.locator("article mark").evaluate_all("all => all.map(each => getComputedStyle(each).background)")
            )
        assert shades[0] != shades[1] and shades[0][0] != shades[0][1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("metric", ["mcrmse", "pearson", "qwk"])
def test_constant_predictions_and_empty_labels_still_give_a_page(make_run, metric):
    table = tiny.table(12).assign(score=[1, 2, np.nan] * 4, size=5.0)
    targets = ["score", "size"]
    for name in "ab":
        make_run(name, table, 2 - table[targets].to_numpy(), f"metric={metric}", targets=targets)
    page = finetune.report("runs/*").read_text(encoding="utf-8")
    assert "Report on 2 runs" in page and "nan" not in page


def test_the_ranking_is_printed_and_texts_can_be_kept_out(make_run, capsys):
    table = tiny.table().assign(text=lambda rows: "private " + rows["text"])
    make_run("worse", table, np.full(40, 0.5))
    make_run("better", table, np.full(40, 0.25))
    assert "private" not in finetune.report("runs/*", worst=0).read_text(encoding="utf-8")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[lines.index("1 runs/better 0.2500") + 1] == "2 runs/worse 0.5000 +0.2500 +0.2500 to +0.2500"


def test_the_page_stays_small_for_many_rows_and_groups(make_run):
    random = np.random.default_rng(0)
    names = np.arange(30_000).astype(str)
    table = pd.DataFrame(
        {"id": names, "text": names, "topic": np.arange(30_000) % 5000, "score": random.random(30_000)}
    )
    make_run("big", table, random.normal(size=30_000), "cv.group=topic")
    page = finetune.report("runs/big").read_text(encoding="utf-8")
    assert len(page) < 80_000 and "The largest 60 of 5,000 groups." in page


@pytest.mark.parametrize(
    ("settings", "message"), [({}, "Name the runs"), ({"runs": "a", "output": "a.csv"}, "web page")]
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        finetune.report(**settings)
