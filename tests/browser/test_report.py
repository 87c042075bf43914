"""The report, as a browser shows it."""

import json
import math

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from tests.report.runs import (
    HOSTILE,
    SPELT_OUT,
    completion,
    episode,
    evaluation,
    look_up,
    started,
    thumbnail,
    with_image,
)
from umbel.report import write_report


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, *runs, width=1300, scheme="light"):
        write_report(runs, output := runs[0] / "report.html")
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        theme = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", theme)
        self.browser.get_log("performance")  # reading a log empties it
        self.browser.get(output.as_uri())

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return [element.text for element in self.all(selector)]

    def point_at(self, selector):
        return ActionChains(self.browser, duration=0).move_to_element(self.one(selector))


@pytest.fixture
def page(chromium):
    yield Page(chromium)
    assert chromium.get_log("browser") == []  # no script failed, and nothing tried to load


def make_run(folder, slope=1.0):
    writer = started(folder)
    for step in (10, 20, 30):
        writer.metrics(step, {"reward": slope * step, "rewards/exact/mean": 1.0, "kl": 0.0, "time/sampling": 2.0})
        logged = [
            completion(f"{step}: {reward}", reward, reward // 2, columns={"answer": "007"}) for reward in range(6)
        ]
        writer.completions(step, "train", logged)
    writer.metrics(30, evaluation("eval", reward=15.0))
    writer.completions(30, "eval", [completion("held out", finished=False)])
    return folder


def test_runs_are_overlaid_and_can_be_hidden(page, tmp_path):
    page.open(make_run(tmp_path / "fast"), make_run(tmp_path / "slow", 0.5))
    assert page.texts(".charts small") == ["reward", "rewards/exact/mean", "kl", "time/sampling", ""]
    page.point_at(".plot circle:nth-of-type(2)").perform()
    assert [text.split("\n") for text in page.texts(".tooltip div")] == [
        ["fast, train, step 20", "20"],
        ["fast, eval, step 30", "15"],
        ["slow, train, step 20", "10"],
        ["slow, eval, step 30", "15"],
    ]
    for box, lines_left in zip(page.all("#legend input"), (6, 0), strict=True):
        box.click()
        assert len(page.all(".plot .line")) == lines_left


def test_a_point_lies_at_its_value_and_step(page, tmp_path):
    page.open(make_run(tmp_path))
    plot = page.one(".plot")
    dot = plot.find_elements(By.TAG_NAME, "circle")[1]
    level, step = (label for label in plot.find_elements(By.TAG_NAME, "text") if label.text == "20")
    assert dot.get_dom_attribute("cx") == step.get_dom_attribute("x")
    assert float(dot.get_dom_attribute("cy")) == pytest.approx(float(level.get_dom_attribute("y")), abs=5)


def test_reading_the_groups_of_each_step(page, tmp_path):
    page.open(make_run(tmp_path))
    assert page.texts("#groups li pre") == ["30: 5", "30: 4", "30: 1", "30: 0"]
    assert page.texts("#groups dd") == ["007", "007"]
    assert page.texts("#groups .scores:first-child .score")[:2] == ["reward 5", "exact 5"]
    assert not page.one("#later").is_enabled()
    page.point_at(".plot circle").click().perform()
    assert (page.one("#step").text, page.one("#groups li pre").text) == ("Step 10", "10: 5")
    page.one("#later").click()
    assert page.one("#step").text == "Step 20"
    page.one("#position").send_keys(Keys.ARROW_LEFT)
    assert page.one("#step").text == "Step 10"
    page.all("#log option")[1].click()
    assert (page.texts("#groups li pre"), page.texts("#groups .warning")) == (["held out"], ["truncated"])


def test_markup_stays_text(page, tmp_path):
    name = "<img src=x onerror=window.ran=1>\u202e"
    writer = started(tmp_path / name)
    writer.metrics(1, evaluation(HOSTILE, **{f"rewards/{HOSTILE}/mean": 1.0}))
    fields = {HOSTILE: HOSTILE}
    one = completion(HOSTILE, prompt=HOSTILE, rewards={HOSTILE: 1.0}, columns=fields, extras=fields)
    writer.completions(1, HOSTILE, [one])
    page.open(tmp_path / name)
    assert page.texts("pre, dt, dd, option, #legend > span:last-child") == [SPELT_OUT] * 8
    assert page.browser.title.startswith(page.one("#legend label").text)
    assert page.one("#legend label").text == r"<img src=x onerror=window.ran=1>\u202e"
    assert not {"\x1b", "\x9b", "\u202e"} & set(page.one("body").text)
    assert (page.all("img"), page.browser.execute_script("return window.ran")) == ([], None)


def test_an_episode_is_shown_turn_by_turn(page, tmp_path):
    (writer := started(tmp_path)).metrics(1, {})
    long = look_up(ending="iterations")
    long.messages += [{"role": "user", "content": str(number)} for number in range(300)]
    writer.completions(1, "train", [episode(long)])
    writer.completions(2, "train", [episode(look_up(with_image("red")), tmp_path)])
    page.open(tmp_path)
    assert [text.split("\n") for text in page.texts(".message")] == [
        ["assistant", "turn 1", "reward 0.5", "I should look it up.", 'look_up({"key": "owl"})'],
        ["tool look_up", "see", "[image]"],
        ["assistant", "turn 2", "It is 7."],
    ]
    assert page.one(".given img").get_property("naturalWidth") == 40
    assert page.texts(".transcript > p") == ["Ended because the policy answered"]
    page.one("#earlier").click()
    assert page.texts(".transcript > p") == ["103 messages not shown", "Ended because it reached the turn limit"]
    assert page.one(".message:last-of-type pre").text == "299"


def test_what_tools_and_the_policy_wrote_stays_text(page, tmp_path):
    (writer := started(tmp_path)).metrics(1, {})
    transcript = look_up(HOSTILE + "\ud800", "w" * 200, HOSTILE, ending="crashed", error=HOSTILE)
    writer.completions(1, "train", [episode(transcript)])
    page.open(tmp_path, width=340)
    assert page.texts(".given b, .given pre") == [SPELT_OUT, SPELT_OUT + r"\ud800"]
    assert page.one(".calls").text.startswith(SPELT_OUT)
    assert page.one(".transcript .warning").text == f"Ended because it crashed: {SPELT_OUT}"
    assert (page.all("img"), page.browser.execute_script("return window.ran")) == ([], None)
    assert page.one("html").get_property("scrollWidth") <= page.one("html").get_property("clientWidth")


def test_the_page_requests_nothing(page, tmp_path):
    page.open(make_run(tmp_path))
    events = [json.loads(entry["message"])["message"] for entry in page.browser.get_log("performance")]
    urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert urls == [page.browser.current_url]


def test_a_long_run_is_binned_and_keeps_its_spike(page, tmp_path):
    writer = started(tmp_path)
    for step in range(1, 5001):
        writer.metrics(step, {"loss": 100.0 if step == 1234 else 0.0, "kl": math.nan if step > 4000 else 1.0})
    page.open(tmp_path)
    assert len(page.one(".plot polyline").get_dom_attribute("points").split()) < 200
    assert page.one(".plot polygon").size["height"] > 0.8 * page.one(".plot svg").size["height"]
    assert page.texts(".warning") == ["train: not finite at 1000 steps, from step 4001"]


def test_only_a_run_that_samples_is_told_to_log_completions(page, tmp_path):
    (writer := started(tmp_path)).metrics(1, {"mean_token_accuracy": 0.5, "loss": 2.0})
    page.open(tmp_path)
    page.point_at(".plot circle").click().perform()
    assert page.texts(".charts small") == ["loss", "mean_token_accuracy"] and "ompletions" not in page.one("body").text
    writer.metrics(2, {"completions/mean_length": 3})
    page.open(tmp_path)
    assert "log_completions=True" in page.one("#completions").text


def test_a_users_metric_is_drawn_whatever_its_name_and_size(page, tmp_path):
    metrics = {HOSTILE: 1e300, "__proto__": -1e-300, "w" * 200: True, "never": math.nan}
    (writer := started(tmp_path)).metrics(1, metrics)
    writer.metrics(2, dict.fromkeys(list(metrics)[:3], 0))
    page.open(tmp_path, width=340)
    assert page.texts("h3") == [SPELT_OUT, *list(metrics)[1:]] and len(page.all(".plot circle")) == 6
    assert (page.all("img"), page.browser.execute_script("return window.ran")) == ([], None)
    assert page.one("html").get_property("scrollWidth") <= page.one("html").get_property("clientWidth")


def test_a_narrow_screen_does_not_scroll_sideways(page, tmp_path):
    long = "w" * 200
    writer = started(tmp_path / long)
    writer.metrics(1, {f"rewards/{long}/mean": 1e-9})
    writer.completions(1, long, [completion(long, prompt=long, rewards={long: 1.0}, columns={long: long})])
    page.open(tmp_path / long, width=340)
    root = page.one("html")
    assert root.get_property("scrollWidth") <= root.get_property("clientWidth")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_systems_theme(page, tmp_path, scheme):
    def brightness(part):
        red, green, blue, _ = json.loads(f"[{page.one('body').value_of_css_property(part)[5:-1]}]")
        return (red + green + blue) / 3

    page.open(make_run(tmp_path), scheme=scheme)
    dark, light = ("color", "background-color") if scheme == "light" else ("background-color", "color")
    assert brightness(dark) < 50 < 200 < brightness(light)


def test_thumbnails_stand_beside_their_prompt(page, tmp_path):
    def shown():
        """Each image's width, and which of red, green and blue it is."""
        script = """
            const pen = new OffscreenCanvas(1, 1).getContext("2d");
            return Promise.all([...document.images].map((image) => image.decode().then(() => {
              pen.drawImage(image, 0, 0);
              return [image.naturalWidth, pen.getImageData(0, 0, 1, 1).data.findIndex((value) => value > 128)];
            })));"""
        return page.browser.execute_script(script)

    runs = [tmp_path / "a", tmp_path / "b"]
    red, green = thumbnail(runs[0], (255, 0, 0), (600, 400)), thumbnail(runs[0], (0, 255, 0))
    blue = thumbnail(runs[1], (0, 0, 255))
    for run, steps in zip(runs, [[[green, HOSTILE, "constructor"], [red]], [[blue]]], strict=True):
        (writer := started(run)).metrics(1, {})
        for step, images in enumerate(steps, start=1):
            writer.completions(step, "train", [completion(prompt="[image]what", images=images)])
    page.open(*runs)
    image, words = page.one(".prompt img").rect, page.one(".prompt pre").rect
    assert shown() == [[256, 0]] and image["x"] + image["width"] < words["x"] and abs(image["y"] - words["y"]) < 2
    page.one("#earlier").click()
    assert (shown(), page.texts(".images span")) == ([[40, 1]], ["no thumbnail"] * 2)
    page.all("#log option")[1].click()
    assert shown() == [[40, 2]]

    page.open(*runs, width=280)
    assert page.one("html").get_property("scrollWidth") <= page.one("html").get_property("clientWidth")
