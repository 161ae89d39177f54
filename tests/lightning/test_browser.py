"""The logs of a real fit, in a real TensorBoard, as a user sees them."""

import shutil

import pytest

from tests.support.boards import board, edited_at, pixels, written
from tests.support.fits import Net, event_curves, fit

pytestmark = pytest.mark.skipif(shutil.which("chromium") is None, reason="there is no `chromium` on PATH")

NAME = "<b>new+(1)*"


def test_the_scalars_the_layout_the_picture_and_the_text_show():
    expect = pytest.importorskip("playwright.sync_api").expect
    from tests.support.browser import PATIENCE_SECONDS, open_tab, page_at, tensorboard

    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    rule, log = {"kind": "scale", "output": "act", "factor": 0.5}, {"histograms": "head.weight"}
    edits = {0: {"rules": {"old": rule}, "log": log}, 3: {"rules": {NAME: rule}, "log": log}}
    logger = fit(Net(), edited_at(edits), logger=board(name="", version="run"), max_steps=7).logger
    last_total = event_curves(logger.log_dir)["grad_norm/total"][6]
    with tensorboard("boards") as address, page_at(address, height=1400) as page:
        total = page.locator("scalar-card", has_text="grad_norm/total").first
        expect(total.locator("line-chart")).to_be_visible()
        expect(total.locator("scalar-card-data-table")).to_contain_text(str(last_total)[:5])

        open_tab(page, "custom_scalars")
        charts = page.locator("tf-custom-scalar-multi-line-chart-card")
        lines = {"Total": 1, "Modules": 2, "Rule old: before and after": 2, f"Rule {NAME}: before and after": 2}
        expect(charts).to_have_count(len(lines))
        for chart, (title, count) in zip(charts.all(), lines.items(), strict=True):
            expect(chart.locator("tf-card-heading")).to_contain_text(title)
            expect(chart.locator(".matches-text")).to_have_text(f"Matches ({count})")

        open_tab(page, "images")
        picture = page.locator("tf-image-loader img")
        drawn = written(logger, "image")["gradient_flow"][6].encoded_image_string
        expect(picture).to_be_visible()
        expect(picture).to_have_js_property("naturalHeight", len(pixels(drawn)))

        open_tab(page, "histograms")
        expect(page.locator("tf-histogram-loader path.outline")).to_have_count(7)

        open_tab(page, "text")
        revisions = page.locator("tf-text-loader")
        expect(revisions).to_have_count(2)
        expect(revisions.first).to_contain_text("old (scale)")
        expect(revisions.last).to_contain_text(f"added '{NAME}'; removed 'old'")
