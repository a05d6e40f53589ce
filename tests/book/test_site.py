"""The built site, opened from file:// in Chromium."""

import functools
import io
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect

from tests.book.figure_checks import (
    check_tour,
    drag,
    largest_gap,
    picture,
    smallest_label,
)
from tests.book.question_checks import check_question
from tools.book import read
from tools.browser import chromium, wait_for_mathematics
from tools.chapters import SITE, chapter_paths, live_figures, page_paths

CHAPTERS = {path.stem for path in chapter_paths()}
HARMLESS = "THEBE_JS_URL"  # The theme declares this constant twice on every page.


@pytest.fixture(scope="module")
def browser(built_site):
    with chromium() as started:
        yield started


def visit(browser, address):
    """Open a page with the network cut off. `page.problems` gathers outside requests and errors."""
    page = browser.new_page(
        viewport={"width": 1280, "height": 900}, offline=True, reduced_motion="reduce"
    )
    page.problems = []
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:")) or page.problems.append(r.url)
    )
    page.on("requestfailed", lambda r: page.problems.append(r.url))
    page.on(
        "pageerror", lambda error: HARMLESS in error.message or page.problems.append(error.message)
    )
    page.goto(address)
    wait_for_mathematics(page)
    expect(page.locator(".ntk-live:not(:has(.ntk-panel))")).to_have_count(0)
    return page


@functools.cache
def anchors(path):
    return {"", *(element["id"] for element in read(path).select("[id]"))}


def check_mathematics(page):
    assert page.locator("mjx-merror, mjx-mtext[style*='red']").all_text_contents() == []
    assert page.locator("article .math:not(:has(mjx-container))").all_text_contents() == []
    prose = page.evaluate("""() => {
        const copy = document.querySelector("article.bd-article").cloneNode(true);
        copy.querySelectorAll("pre, code, script, .math, .cell_output").forEach(e => e.remove());
        return copy.textContent;
    }""")
    assert not [mark for mark in ("$", "\\(", "```") if mark in prose]


def check_links_and_images(page):
    for address in set(page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)")):
        target = urlsplit(address)
        if target.scheme == "file":
            path = Path(url2pathname(target.path))
            assert path.is_file(), address
            assert path.suffix != ".html" or unquote(target.fragment) in anchors(path), address
    faulty = "images => images.filter(i => !i.alt.trim() || !i.naturalWidth).map(i => i.src.slice(0, 80))"
    assert page.eval_on_selector_all("img", faulty) == []


def check_sliders(figure):
    """Each must change the picture, by key and by mouse, and keep still while it does."""
    for slider in figure.get_by_role("slider").all():
        slider.press("Home")
        first, box = picture(figure), slider.bounding_box()
        slider.click(position={"x": box["width"] - 2, "y": box["height"] / 2})
        assert slider.input_value() == slider.get_attribute("max")
        assert slider.bounding_box()["width"] == box["width"]
        assert picture(figure) != first or figure.locator("[aria-disabled=false]").count()
    for step in figure.locator(".ntk-step").all():
        step.press("Enter")
        expect(step).to_have_attribute("aria-current", "step")


def check_live(page, figure, trials):
    assert len(trials) >= 4
    assert largest_gap(figure, trials) < 1e-8
    figure.get_by_role("button", name="Reset", exact=True).click()
    for handle in figure.locator(".ntk-handle:not(.ntk-fixed)").all()[:1]:
        before = picture(figure)
        drag(page, handle, 25, -25)
        assert picture(figure) != before


def check_solution(solution):
    def is_open():
        return "toggle-hidden" not in solution.get_attribute("class")

    assert not is_open()
    words = solution.locator(".admonition-title a").first
    words.scroll_into_view_if_needed()
    words.click(force=True)  # The header takes the click, since its words are no link.
    assert is_open()
    solution.locator("button.toggle-button").first.press("Enter")
    assert not is_open()
    solution.locator("button.toggle-button").first.press("Space")
    assert is_open()


def check_narrow_screen(page):
    page.set_viewport_size({"width": 375, "height": 700})
    overflowing = """() => {
        const scrolls = e => e.tagName != "ARTICLE"
            && (getComputedStyle(e).overflowX == "auto" || scrolls(e.parentElement));
        return [...document.querySelectorAll("article.bd-article *:not(mjx-assistive-mml *, svg *)")]
            .filter(e => e.checkVisibility() && e.getBoundingClientRect().right > 376 && !scrolls(e))
            .map(e => e.tagName + ": " + e.textContent.slice(0, 60));
    }"""
    page.wait_for_function("document.documentElement.scrollWidth <= 375", timeout=5000)
    assert page.evaluate(overflowing) == []
    margins = """texts => texts.filter(text => {
        const range = new Range();
        range.selectNodeContents(text);
        const { left, right } = range.getBoundingClientRect();
        return text.checkVisibility() && (left < 8 || right > 367);
    }).map(text => text.textContent.slice(0, 60))"""
    assert page.eval_on_selector_all("article :is(h1, h2, figcaption)", margins) == []
    scrollbars = "spans => spans.filter(s => s.offsetHeight > s.clientHeight + 2 && s.clientHeight)"
    assert page.eval_on_selector_all("article span.math", scrollbars + ".length") == 0
    cut = page.eval_on_selector_all(
        "article div.math > mjx-container", "all => all.map(e => e.scrollWidth > e.clientWidth + 3)"
    )
    assert sum(cut) <= len(cut) / 10
    for figure in page.locator("figure:has(.ntk-stage):visible").all():
        assert smallest_label(figure) >= 9, figure.locator("figcaption").text_content()


@pytest.mark.parametrize("path", page_paths(), ids=lambda path: path.stem)
def test_page(browser, path):
    assert path.stat().st_size < 1_500_000
    with visit(browser, path.as_uri()) as page:
        check_mathematics(page)
        check_links_and_images(page)
        solutions = page.locator("div.solution").all()
        for solution in solutions:
            check_solution(solution)
        for question in page.locator(".cell .ntk-question").all():
            check_question(question)
        assert page.locator(".cell:has(.ntk-question) .cell_input").count() == 0
        touchable = page.locator("figure:has(.ntk-panel)").all()
        assert path.stem not in CHAPTERS or (touchable and solutions)
        for figure in touchable:
            check_sliders(figure)
        for figure, stored in zip(page.locator(".ntk-live").all(), live_figures(path), strict=True):
            check_live(page, figure, stored.live)
            check_tour(figure, stored.get("tour", []))
        check_narrow_screen(page)
        assert page.problems == []


@pytest.mark.parametrize(
    "kind",
    ["intro", "2-ntk/06-*", "problems/06-*", "../search"]
    + [f"appendix/{name}" for name in ("glossary", "claims", "api", "bibliography")],
)
def test_meets_wcag_2_1_aa_in_both_themes(browser, kind):
    def violations(only):
        options = {"runOnly": only, "resultTypes": ["violations"]}
        found = Axe().run(page, options=options).response["violations"]
        return [(rule["id"], node["html"][:99]) for rule in found for node in rule["nodes"]]

    (path,) = (SITE / "book").glob(f"{kind}.html")
    with visit(browser, path.as_uri() + "?q=kernel" * ("search" in kind)) as page:
        page.add_style_tag(content="* { transition: none !important; animation: none !important }")
        page.evaluate("""() => {
            for (const fold of [".toggle-hidden .toggle-button", ".hide > summary", ".ntk-hint > summary"])
                document.querySelector(`article ${fold}`)?.click();
            for (const question of document.querySelectorAll(".ntk-question"))
                question.querySelector("button").click();
        }""")
        assert violations(["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"]) == []
        page.evaluate("document.documentElement.dataset.theme = 'dark'")  # Only colours change.
        assert violations(["color-contrast", "link-in-text-block"]) == []


def test_punctuation_stays_on_the_line_of_its_formula(browser):
    stranded = """() => {
        const found = [], paragraphs = document.querySelectorAll("section > p:has(span.math)");
        const marks = [...paragraphs].flatMap(p => [...p.querySelectorAll("span.math")])
            .filter(formula => /^[.,]/.test(formula.nextSibling?.data ?? ""));
        for (let width = 300; width < 400; width += 10) {
            for (const p of paragraphs) p.style.width = `${width}px`;
            for (const formula of marks) {
                const mark = new Range();
                mark.setStart(formula.nextSibling, 0);
                mark.setEnd(formula.nextSibling, 1);
                if (mark.getBoundingClientRect().left < formula.getBoundingClientRect().left)
                    found.push(formula.textContent);
            }
        }
        return [marks.length, found];
    }"""
    with visit(browser, next(SITE.glob("book/2-ntk/06-*.html")).as_uri()) as page:
        count, found = page.evaluate(stranded)
        assert count > 10 and found == []
        assert page.get_by_text("Back to top").count() == 0


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_captions_and_claims_are_legible(browser, theme):
    """No opaque box of the theme's own may stand between them and the page, whose colour their text suits."""
    boxes = """texts => texts.flatMap(text => {
        const found = [];
        for (let e = text.parentElement; e.tagName != "ARTICLE"; e = e.parentElement)
            found.push(getComputedStyle(e).backgroundColor);
        return found;
    })"""
    with visit(browser, page_paths()[0].as_uri()) as page:
        page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        assert set(page.eval_on_selector_all("figcaption, .ntk-claim", boxes)) == {
            "rgba(0, 0, 0, 0)"
        }


def test_a_figure_s_paper_takes_the_colour_of_the_dark_page(browser):
    with visit(browser, page_paths()[0].as_uri()) as page:
        page.evaluate("document.documentElement.dataset.theme = 'dark'")
        pixels = Image.open(io.BytesIO(page.locator(".ntk-stage").screenshot())).convert("L")
        assert np.median(pixels) < 40 < 200 < np.max(pixels)


@pytest.mark.parametrize(
    ("query", "place"),
    [("spectral bias", "glossary.html#term-spectral-bias"), ("kappa", "#def-05"), ("κ", "#def-05")],
)
def test_search_leads_to_a_passage_and_quotes_it(browser, query, place):
    with visit(browser, (SITE / "search.html").as_uri() + f"?q={query}") as page:
        results = page.locator("#search-results li")
        expect(results.first.locator("a")).to_have_attribute("href", re.compile(place))
        expect(results.first.locator("p")).to_contain_text(re.compile("[a-z]+ [a-z]+ [a-z]+"))
        expect(page.locator("#search-results")).not_to_contain_text("\\(")
        assert page.problems == []


@pytest.mark.parametrize("fold", [".solution", ".tag_hide-cell"])
def test_a_link_to_a_folded_claim_brings_it_into_view(browser, fold):
    path, claim = next(
        (path, claim)
        for path in page_paths()[1:]
        for claim in read(path).select(f"{fold} .ntk-claim")
    )
    with visit(browser, f"{path.as_uri()}#{claim['id']}") as page:
        expect(page.locator(f"#{claim['id']}")).to_be_in_viewport(ratio=0.9)


def test_the_phone_s_contents_drawer_closes_on_a_tap(browser):
    with visit(browser, page_paths()[1].as_uri()) as page:
        page.set_viewport_size({"width": 375, "height": 700})
        page.locator(".secondary-toggle:visible").click()
        page.locator("dialog[open]").get_by_role("link", name="Takeaways").click()
        expect(page.locator("dialog[open]")).to_have_count(0)
        expect(page.locator("#takeaways h2")).to_be_in_viewport()


def test_only_an_equation_that_scrolls_has_a_shadow(browser):
    with visit(browser, page_paths()[1].as_uri()) as page:
        equation = page.locator("article div.math > mjx-container").first
        expect(equation).to_have_css("box-shadow", "none")
        equation.evaluate("equation => equation.style.maxWidth = '40px'")
        expect(equation).to_have_css("box-shadow", re.compile("inset"))
