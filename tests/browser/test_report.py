"""The report, as a browser shows it."""

import json
import math

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.report.runs import (
    HOSTILE,
    SPELT_OUT,
    completion,
    episode,
    evaluation,
    look_up,
    record,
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
    assert page.texts("section > .charts small") == ["reward", ""]
    page.point_at(".plot circle:nth-of-type(2)").perform()
    assert [text.split("\n") for text in page.texts(".tooltip div")] == [
        ["fast, train, step 20", "20"],
        ["fast, eval, step 30", "15"],
        ["slow, train, step 20", "10"],
        ["slow, eval, step 30", "15"],
    ]
    for box, lines_left in zip(page.all("#legend input"), (3, 0), strict=True):
        box.click()
        assert len(page.all(".plot .line")) == lines_left


def test_a_point_lies_at_its_value_and_step(page, tmp_path):
    page.open(make_run(tmp_path))
    plot = page.one(".plot")
    dot = plot.find_elements(By.TAG_NAME, "circle")[1]
    level, step = (label for label in plot.find_elements(By.TAG_NAME, "text") if label.text == "20")
    assert dot.get_dom_attribute("cx") == step.get_dom_attribute("x")
    assert float(dot.get_dom_attribute("cy")) == pytest.approx(float(level.get_dom_attribute("y")), abs=5)


def test_the_page_opens_with_the_health_of_each_run(page, tmp_path):
    for name, clipped in {"well": 0.0, "cut": 0.5}.items():
        writer = started(tmp_path / name)
        for step in (1, 2):
            writer.metrics(step, {"step_time": 1.0, "reward": step / 4, "completions/clipped_ratio": clipped})
        record(tmp_path / name, max_completion_length=8)
    started(tmp_path / "untrained").metrics(0, evaluation("eval", reward=1.0))
    page.open(tmp_path / "well", tmp_path / "cut", tmp_path / "untrained")
    assert page.one("main h2").text == "Summary"
    assert page.texts("#health p") == [
        "well: Health check after 2 steps: no problem found. The reward went from 0.25 to 0.5.",
        "cut: Health check after 2 steps: 1 problem found. The reward went from 0.25 to 0.5.",
        "50% of the completions were truncated at `max_completion_length=8`. Raise that limit, or check that the model "
        "writes its stop token.",
        "untrained: No training step was logged, so there is nothing to check.",
    ]
    assert page.texts("#differences p")[0] == "The recorded options are the same."


def test_the_summary_shows_the_options_that_differ(page, tmp_path):
    runs = [make_run(tmp_path / name) for name in ("a", "old", "b")]
    record(runs[0], beta=0.0, seed=1, temperature=1, default_of_a=1, set_in_a=2, changed=["set_in_a"])
    record(runs[2], HOSTILE, beta=0.04, seed=1, temperature=1.0)
    page.open(*runs, width=340)
    assert [page.texts(f"#differences tr > :nth-child({column})") for column in (1, 2, 3)] == [
        ["", "Model", "beta", "set_in_a"],
        ["a", "tiny", "0.0", "2"],
        ["b", SPELT_OUT, "0.04", "–"],
    ]
    assert page.texts("#differences p") == ["old has no run record, so its options cannot be compared."]
    assert (page.all("img"), page.browser.execute_script("return window.ran")) == ([], None)
    assert page.one("html").get_property("scrollWidth") <= page.one("html").get_property("clientWidth")
    page.open(runs[0])
    assert page.all("#differences") == []


def test_the_summary_shows_where_the_time_went(page, tmp_path):
    writer = started(tmp_path / "run", step=100)  # resumed from a checkpoint in another folder
    writer.metrics(110, {"step_time": 10.0, "time/sampling": 8.0, "time/training": 1.0, "time/sampler_idle": 5.0})
    writer.metrics(110, evaluation("eval", runtime=50.0))
    writer.metrics(115, {"step_time": 10.0, "time/sampling": 4.0, "time/training": 6.0, "time/syncing": 0.0})
    writer.metrics(115, evaluation("train", runtime=999.0))
    page.open(tmp_path / "run")
    assert page.texts("#time p, .phases span") == [
        "run: 3.3 min",
        *("sampling 50% (1.7 min)", "training 20% (40.0 s)", "other 5% (10.0 s)", "evaluation 25% (50.0 s)"),
    ]
    shares = [part.rect["width"] / page.one(".bar").rect["width"] for part in page.all(".bar i")]
    assert list(filter(None, shares)) == pytest.approx([0.5, 0.2, 0.05, 0.25], abs=0.002)


def test_constant_charts_are_folded_until_they_are_asked_for(page, tmp_path):
    page.open(make_run(tmp_path))
    assert (page.one("#curves summary").text, page.texts("details small")) == ("Constant metrics (3)", [""] * 3)
    page.one("#curves summary").click()
    WebDriverWait(page.browser, 10).until(lambda _: len(page.all("details .plot circle")) == 9)
    assert page.texts("details small") == ["rewards/exact/mean", "kl", "time/sampling"]


def test_each_split_has_its_own_marker_as_in_the_legend(page, tmp_path):
    def shapes(selector):
        return [(each.tag_name, (each.get_dom_attribute("d") or "").partition(" ")[2]) for each in page.all(selector)]

    (writer := started(tmp_path)).metrics(1, {"loss": 1.0})
    writer.metrics(1, evaluation("eval_easy", loss=2.0))
    writer.metrics(1, evaluation("eval_hard", loss=3.0))
    page.open(tmp_path)
    drawn = shapes("#curves section:first-child :is(circle, path)")
    assert len(set(drawn)) == 3 and drawn == shapes("#legend :is(circle, path)")
    assert page.one(".plot path").value_of_css_property("fill") == "rgb(255, 255, 255)"


def test_smoothing_averages_the_training_curve_only(page, tmp_path):
    writer = started(tmp_path)
    for step, loss in enumerate([0.0, 7.0, math.nan, 0.0], start=1):
        writer.metrics(step, {"loss": loss})
        writer.metrics(step, evaluation("eval", loss=1.0))
    page.open(tmp_path)
    assert page.all(".smoothed") == []
    page.one("#smoothing").send_keys(Keys.ARROW_RIGHT * 50)
    [curve] = page.all(".smoothed")
    zero, seven, _ = (float(dot.get_dom_attribute("cy")) for dot in page.all(".plot circle"))
    heights = [float(point.split(",")[1]) for point in curve.get_dom_attribute("points").split()]
    assert [7 * (height - zero) / (seven - zero) for height in heights] == pytest.approx([0, 14 / 3, 2], abs=0.01)
    page.point_at(".plot circle:nth-of-type(2)").perform()
    assert (page.one("#weight").text, page.one(".tooltip b").text) == ("0.5", "7")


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
    assert page.texts(".charts h3") == [SPELT_OUT, *list(metrics)[1:]] and len(page.all(".plot circle")) == 6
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
