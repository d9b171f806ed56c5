"""Images in stored samples, in the terminal, in W&B and on the page of `nemo-rl compare`."""

import base64
import json

import PIL.Image
import pytest
import wandb

from nemo_rl.base.failure import Failure
from nemo_rl.cli import main
from nemo_rl.rollouts import summary
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import RunFolder
from nemo_rl.tracking.logger import RunLogger
from nemo_rl.tracking.samples import Sample
from tests.support.image_groups import group, image
from tests.support.jobs import read_lines
from tests.support.logged_runs import record, sample

RED, BLUE = image("red"), image("blue", (30, 400))
SAMPLES = [*summary.samples([group(RED), group(RED, from_tool=BLUE)]), Sample(2, "only text", "yes", 0.0)]


def stored(shown):
    width, height = shown.size
    return {"type": "image", "width": width, "height": height, "thumbnail": f"thumbnails/{shown.digest}.jpg"}


def log(path, **settings):
    with RunFolder(str(path)) as folder, RunLogger(LoggerConfig(**settings), folder, {}, 1) as logger:
        logger.record_failure(1, Failure("raised", "kind"), SAMPLES[0])
        logger.log(1, {"train/reward": 1}, SAMPLES)


def page_of(folder):
    assert main(["compare", str(folder), "--out", str(folder / "page.html")]) == 0
    return (folder / "page.html").read_text()


def test_samples_name_one_small_file_for_each_image_and_the_terminal_has_a_note(tmp_path, capsys):
    log(tmp_path)
    single, _, episode, _, text = read_lines(tmp_path / "rollouts.jsonl")
    assert single["prompt"] == [{"role": "user", "content": [stored(RED), {"type": "text", "text": "What is it?"}]}]
    assert single["columns"] == {"image": stored(RED), "id": 7}
    assert episode["messages"][2]["content"] == [{"type": "text", "text": "Here: "}, stored(BLUE)]
    assert "images" not in single.keys() | text.keys()
    sizes = {path.stem: PIL.Image.open(path).size for path in (tmp_path / "thumbnails").iterdir()}
    assert sizes == {RED.digest: (192, 144), BLUE.digest: (14, 192)}
    printed = capsys.readouterr().out
    assert "[image 512x384]What is it? → red" in printed and "columns: {'image': '[image 512x384]'" in printed


def test_a_thumbnail_that_cannot_be_written_is_a_warning_and_the_page_has_a_note(tmp_path, capsys):
    (tmp_path / "thumbnails").write_text("")
    log(tmp_path)
    assert capsys.readouterr().out.count("Cannot write a thumbnail") == 1
    assert "user: [image 512x384]What is it?" in page_of(tmp_path)


def test_the_page_embeds_each_thumbnail_once(tmp_path):
    log(tmp_path)
    page = page_of(tmp_path)
    assert [page.count(base64.b64encode(path.read_bytes()).decode()) for path in tmp_path.glob("thumbnails/*")] == [
        1,
        1,
    ]
    assert page.count(f'class="thumbnail image-{RED.digest}"') == 6


@pytest.mark.parametrize(
    "change",
    [{"thumbnail": "../private.jpg"}, {"width": '1"><b>'}, {"thumbnail": f"thumbnails/{'0' * 32}.jpg"}],
    ids=["a path", "markup", "a link"],
)
def test_the_page_embeds_nothing_but_a_runs_thumbnails(tmp_path, change):
    folder = record(tmp_path / "run", {}, [{"step": 1}], [sample(1, columns={"image": stored(RED) | change})])
    (folder / "thumbnails").mkdir()
    for path in (tmp_path / "private.jpg", folder / stored(RED)["thumbnail"]):
        RED.open().save(path)
    (folder / "thumbnails" / f"{'0' * 32}.jpg").symlink_to(tmp_path / "private.jpg")
    page = page_of(folder)
    assert "url(data:image/jpeg" not in page and '1"><b>' not in page


@pytest.mark.slow
def test_wandbs_table_has_the_thumbnails(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    try:
        log(tmp_path / "run", wandb_enabled=True)
    finally:
        wandb.teardown()
    assert "W&B did not take" not in capsys.readouterr().out
    # The table's artifact has the images. It waits in W&B's staging folder until `wandb sync`.
    staged = [path.read_bytes() for path in tmp_path.glob("**/artifacts/staging/*")]
    table = next(json.loads(content) for content in staged if content.startswith(b"{"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [[cell["width"] for cell in row["images"] or ()] for row in rows] == [[192]] * 2 + [[192, 14]] * 2 + [[]]
    assert "[image 512x384]What is it?" in rows[0]["prompt"]
    thumbnails = [path.read_bytes() for path in tmp_path.glob("run/thumbnails/*")]
    assert [staged.count(content) for content in thumbnails] == [1, 1]
