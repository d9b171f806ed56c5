"""The page of `nemo-rl compare` in a real browser: the system's Chromium, driven by playwright."""

import io
import json
import shutil
from contextlib import contextmanager

import numpy as np
import PIL.Image
import pytest

from nemo_rl.cli import main
from nemo_rl.rollouts import summary
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import METRICS, RunFolder
from nemo_rl.tracking.logger import RunLogger
from tests.support import image_groups
from tests.support.logged_runs import accuracy, record, record_chain, record_evaluation, sample

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs the program chromium")]

FLAGS = "no-sandbox disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
HOSTILE = "<img src=x onerror=alert(1)><b>%{y}&amp;\"'<!--<script>"
STEPS = 10_000
SPIKE_RUN, SPIKE_STEP, SPIKE = 3, 6173, 987.6543


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = [f"--{flag}" for flag in (*FLAGS.split(), "disable-sync")]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@contextmanager
def compared(browser, folder, **options):
    """Write and open the page of the runs in a folder. It must log no error, and request nothing."""
    path = folder / "page.html"
    assert main(["compare", str(folder), "--out", str(path)]) == 0
    page = browser.new_page(viewport={"width": 1400, "height": 900}, **options)
    complaints, requests = [], []
    page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
    page.goto(path.as_uri())
    settle(page)
    yield page
    assert page.locator("a, img").count() == 0
    page.close()
    assert not complaints and requests == [path.as_uri()]


def settle(page):
    """Wait until the charts on the screen are drawn. The page learns within two frames which those are."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))")
    page.wait_for_selector("body[aria-busy=false]")


def chart(page, metric):
    plot = page.locator(f"#metrics .chart[data-metric={json.dumps(metric)}] .plot")
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    settle(page)
    return plot


def position(plot, x, y):
    """Where a point of a chart is in the window."""
    script = """(plot, [x, y]) => {
        const {xaxis, yaxis} = plot._fullLayout, box = plot.querySelector('.nsewdrag').getBoundingClientRect();
        return [box.x + xaxis.d2p(x), box.y + yaxis.d2p(y)];
    }"""
    return plot.evaluate(script, [x, y])


def hover(plot, x, y):
    """Point at a place in a chart. Return the tooltip's heading, and its other cells by the run's label."""
    page = plot.page
    page.mouse.move(0, 0)
    page.wait_for_selector("#tooltip", state="hidden")
    page.mouse.move(*position(plot, x, y))
    page.wait_for_selector("#tooltip")
    cells = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    (heading, *_), *rows = page.locator("#tooltip tr").evaluate_all(cells)
    return heading, {label: values for label, *values in rows}


def traces(plot):
    return plot.evaluate("plot => plot.data.map(({meta, mode, x, y}) => ({run: meta, mode, x, y}))")


def record_long_sweep(folder):
    """Ten runs of 10,000 steps with 50 metrics of random values. Returns the metrics' names, and each run's norms."""
    names = ["train/grad_norm", "train/reward", "train/loss", "train/math/prompts", "train/math/reward"]
    names += [f"{prefix}/metric_{n}" for prefix in ("train/logged", "packing", "performance") for n in range(15)]
    norms = []
    for run in range(10):
        values = np.random.default_rng(run).random((STEPS, len(names)))
        if run == SPIKE_RUN:
            values[SPIKE_STEP - 1, 0] = SPIKE
        norms.append(values[:, 0])
        path = record(folder / "sweep" / str(run), {"grpo": {"seed": run}}, [])
        with (path / METRICS).open("w") as file:
            for step, row in enumerate(values.tolist(), 1):
                validation = accuracy("aime", step / STEPS) if step % 500 == 0 else {}
                print(json.dumps({"step": step, **dict(zip(names, row, strict=True)), **validation}), file=file)
    return [*names, *accuracy("aime", 0)], norms


def test_ten_runs_of_ten_thousand_steps(browser, tmp_path):
    names, norms = record_long_sweep(tmp_path)
    with compared(browser, tmp_path) as page:
        assert (tmp_path / "page.html").stat().st_size < 30e6
        charted = page.locator("#metrics .chart").evaluate_all("charts => charts.map((chart) => chart.dataset.metric)")
        assert sorted(charted) == sorted(names)
        groups = ["train", "Data set math", "Data set aime", "packing", "performance"]
        assert page.locator("#metrics h2").all_text_contents() == groups
        assert 0 < page.locator(".main-svg:first-child").count() < 15  # only the charts near the screen are drawn

        # The spike of one step is drawn, and hovering gives each run's value and its moving average.
        plot = chart(page, "train/grad_norm")
        for weight in (0.99, 0.5):
            page.fill("#smoothing", str(weight))
            settle(page)
            heading, rows = hover(plot, SPIKE_STEP, SPIKE)
            assert heading == "Step 6,173" and rows[f"seed={SPIKE_RUN}"][0] == str(SPIKE)
            for run, values in enumerate(norms):
                average = np.average(values[:SPIKE_STEP], weights=weight ** np.arange(SPIKE_STEP)[::-1])
                shown = [float(cell) for cell in rows[f"seed={run}"]]
                assert shown == pytest.approx([values[SPIKE_STEP - 1], average], rel=1e-6)
        page.fill("#smoothing", "0")
        settle(page)
        assert hover(plot, SPIKE_STEP, SPIKE)[1][f"seed={SPIKE_RUN}"] == [str(SPIKE)]

        # Zooming in brings back every step, on the other charts too, and a double click undoes it.
        for first, last in ((5800, 6600), (6150, 6200)):
            page.mouse.move(*position(plot, first, SPIKE / 2))
            page.mouse.down()
            page.mouse.move(*position(plot, last, SPIKE / 2), steps=3)
            page.mouse.up()
            settle(page)
        other = chart(page, "train/logged/metric_0")
        steps = traces(other)[0]["x"]
        assert steps == list(range(steps[0], steps[-1] + 1)) and steps[0] < SPIKE_STEP < steps[-1] < steps[0] + 100
        page.mouse.dblclick(*position(other, SPIKE_STEP, 0.5), delay=20)
        page.wait_for_function("plot => plot.data[0].x[0] === 1", arg=other.element_handle())

        # A hidden run leaves the charts that are drawn, and the ones that are drawn later.
        page.locator("#runs input").nth(SPIKE_RUN).uncheck()
        for metric in ("train/grad_norm", "validation/aime/accuracy", "performance/metric_9"):
            assert {trace["run"] for trace in traces(chart(page, metric))} == set(range(10)) - {SPIKE_RUN}

        page.fill("#search", "MATH rew")
        assert page.locator(".chart:visible h3").all_text_contents() == ["train/math/reward"]
        assert chart(page, "train/math/reward").locator("path.js-line").count() == 9


def test_users_text_stays_text_and_odd_curves_are_drawn(browser, tmp_path):
    metric = f"train/{HOSTILE}</script>"
    losses = [1.0, None, 3.0, None, *range(5, 50)]
    rows = [{"step": step, "train/loss": loss, "tokens": 2**24 + step} for step, loss in enumerate(losses, 1)]
    rows[0] |= {metric: 1e300, "train/lr": None, "train/gen_kl_error": "text"} | accuracy(HOSTILE, 0.5)
    samples = [sample(1, completion=f"</script>{HOSTILE}", dataset=HOSTILE)]
    record(tmp_path / HOSTILE, {"data": {"system_prompt": HOSTILE}}, rows, samples, samples)
    path = record(tmp_path / "going", {"data": {"system_prompt": "plain"}}, [{"step": 3, "train/loss": 0.5}])
    with (path / METRICS).open("a") as file:
        file.write('{"step": 4, "train/lo')
    record(tmp_path / "starting", {}, [])

    with compared(browser, tmp_path, color_scheme="dark") as page:
        label = page.locator("#runs .label").first.text_content()
        assert label.startswith(HOSTILE) and page.locator("#results th").nth(2).text_content() == HOSTILE
        assert page.locator(".samples td").all_text_contents().count(f"</script>{HOSTILE}") == 2
        assert hover(chart(page, metric), 1, 1e300) == ("Step 1", {label: ["1e+300"]})
        assert page.locator("b").count() == 0

        plot = chart(page, "train/loss")
        line, dots = (trace for trace in traces(plot) if trace["run"] == 0)
        assert line["y"] == losses and dots["y"] == [1, 3]  # a point between two gaps has no line
        assert hover(plot, 3, 0.5) == ("Step 3", {label: ["3"], "going system_prompt=plain": ["0.5"]})
        assert hover(chart(page, "tokens"), 25, 2**24 + 25)[1] == {label: ["16,777,241"]}

        assert plot.evaluate("plot => document.documentElement.className") == "dark"
        plot = chart(page, "train/lr")
        dark_background = plot.evaluate("plot => plot.layout.plot_bgcolor")
        page.uncheck("#dark")
        page.check("#log-scale")
        settle(page)
        assert plot.evaluate("plot => plot.layout.plot_bgcolor") != dark_background
        assert plot.evaluate("plot => plot.layout.yaxis.type") == "log"


def test_evaluations_are_bars(browser, tmp_path):
    for number, model in enumerate(("base", "tuned")):
        record_evaluation(tmp_path / "eval_1" / str(number), model, accuracy("math", 0.25 + number / 2))
    with compared(browser, tmp_path) as page:
        assert page.locator("#results td").all_text_contents() == ["25.0% ± 3.0", "75.0% ± 3.0"]
        plot = chart(page, "validation/math/accuracy")
        assert plot.locator(".bars .point").count() == 2
        assert hover(plot, 1, 0.5)[1] == {"tuned": ["0.75"], "base": ["0.25"]}


def test_the_overview_of_a_chain_has_each_set_and_keeps_pair_accuracy_apart(browser, tmp_path):
    record_chain(tmp_path)
    with compared(browser, tmp_path) as page:
        assert page.locator("#overview .chart h3").all_text_contents() == [
            *("Validation accuracy", "Validation pair accuracy"),
            *("Validation pair accuracy: pairs", "Validation accuracy: math"),
            *("Validation loss of SFT", "Validation loss of SFT: chats", "Validation loss"),
        ]
        labels = page.locator("#runs .label").all_text_contents()
        assert set(page.locator("main .label").all_text_contents()) == set(labels)
        for number, expected in enumerate([{"grpo", "eval of results/sft", "eval of results/grpo"}, {"dpo"}]):
            plot = page.locator("#overview .plot").nth(number)
            plot.scroll_into_view_if_needed()
            settle(page)
            assert {labels[trace["run"]] for trace in traces(plot)} == expected
        assert page.locator(".phases .label").all_text_contents() == ["dpo", "grpo", "sft"]
        assert page.locator(".phases").evaluate("list => list.scrollHeight <= list.clientHeight")


def test_a_thumbnail_is_drawn_in_the_shape_and_colour_of_its_image(browser, tmp_path):
    groups = [image_groups.group(image_groups.image("red"), from_tool=image_groups.image("blue", (64, 32)))]
    with RunFolder(str(tmp_path)) as folder, RunLogger(LoggerConfig(), folder, {}, 1) as logger:
        logger.log(1, {"train/reward": 1}, list(summary.samples(groups)))
    with compared(browser, tmp_path) as page:
        drawn = PIL.Image.open(io.BytesIO(page.get_by_role("img", name="[image 64x32]").first.screenshot()))
    assert drawn.size == pytest.approx((64, 32), abs=1)
    assert drawn.convert("RGB").getpixel((32, 16)) == pytest.approx((0, 0, 255), abs=3)
