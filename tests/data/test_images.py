"""Rows with images, from files and from Python up to `Problem` and `Batch`."""

import base64
import csv
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.algorithms.dpo import _hash
from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.image import Image
from nemo_rl.chat.images import IMAGE_MARK
from nemo_rl.chat.messages import read_message
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config.compose import compose
from nemo_rl.data import cache, image_urls, parallel
from nemo_rl.data.examples import to_batch
from nemo_rl.data.pairs import pair_batch
from nemo_rl.data.plain_rows import PlainRowConverter
from nemo_rl.data.prepare import prepare
from nemo_rl.data.rows import MemoryRows
from nemo_rl.envs.program import Description
from nemo_rl.errors import UserError
from nemo_rl.nn.image_processor import ImageProcessor
from nemo_rl.run.python_inputs import PythonInputs
from nemo_rl.run.rows import load_problems, load_rows
from tests.support import vision
from tests.support.data import write
from tests.support.image_rows import ImageInputs, data_url, pictures, pixels
from tests.support.inputs import turn

IMAGE = {"type": "image"}
QUESTION = {"prompt": "how?", "answer": "1"}
PAIR = {"prompt": "how?", "chosen": "1", "rejected": "2"}
ROWS = {"grpo": QUESTION, "sft": QUESTION, "dpo": PAIR}
PLACEHOLDERS = 4  # of each image, in the tiny LLaVA


def text(words):
    return {"type": "text", "text": words}


def asking(*parts):
    return {"prompt": [turn("user", list(parts))], "answer": "1"}


@pytest.fixture
def given(vision_folder, tmp_path):
    return ImageInputs(vision_folder("llava"), tmp_path)


def from_python(given, command, rows, *overrides):
    job = compose(ALGORITHMS[command], given.overrides("<python>", *overrides))
    inputs = PythonInputs(rows={"data.train": MemoryRows(rows, "train")})
    return load_rows(job, ModelInfo.open(job.policy), inputs)


def test_every_way_to_give_an_image_in_a_file_makes_the_same_problem(given):
    encoded = base64.b64encode(vision.png(1)).decode()
    carrying = [
        {"type": "image", "image": "1.png"},
        {"type": "image", "path": "1.png", "text": None},
        {"type": "image_url", "image_url": {"url": data_url(1), "detail": "low"}},
        {"type": "input_image", "image_url": data_url(1)},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
    ]
    rows = [
        QUESTION | {"image": "1.png"},
        QUESTION | {"Images": [str(given.folder / "1.png")]},
        QUESTION | {"image": data_url(1), "images": []},
        QUESTION | {"images": [{"image": (given.folder / "1.png").as_uri()}]},
        QUESTION | {"images": [{"bytes": None, "path": "1.png"}, None]},
        QUESTION | {"prompt": "<image>how?", "images": ["1.png"]},
        asking(IMAGE, text("how?")) | {"image": "1.png"},
        asking({"type": "image", "index": 0, "image": {"bytes": None, "path": None}}, text("how?"))
        | {"image": "1.png"},
        {"conversations": [{"from": "human", "value": "<image>how?"}, {"from": "gpt", "value": "1"}], "image": "1.png"},
        *(asking(part, text("how?")) for part in carrying),
        {"prompt": json.dumps(asking(carrying[0], text("how?"))["prompt"]), "answer": "1"},
    ]
    expected = given.expected([vision.user(vision.picture(1), "how?")], add_generation_prompt=True)
    problems = given.rows("grpo", rows)
    assert [problem.tokens.tolist() for problem in problems] == [expected] * len(rows)
    assert [pixels(problem.images) for problem in problems] == [pictures(1)] * len(rows)
    assert all(problem.images[0].image.data is None for problem in problems)

    image = problems[0].images[0].image
    assert problems[0].row.columns["image"] == image and problems[1].row.columns["Images"] == [image]
    assert problems[0].prompt == "how?"
    assert problems[6].prompt == [turn("user", IMAGE_MARK + "how?", images=[image])]


def test_images_fill_the_places_in_order_around_those_that_parts_carry(given):
    first = turn("user", [text("a"), IMAGE, {"type": "image", "image": "2.png"}])
    row = {"messages": [first, turn("assistant", "b"), turn("user", [IMAGE, text("c")]), turn("assistant", "d")]}
    [example] = given.rows("sft", [row | {"images": ["3.png", "0.png"]}])
    assert pixels(example.images[0]) == pictures(3, 2, 0)


def test_a_relative_path_starts_from_the_file_that_has_the_row(given):
    for seed in (1, 2):
        write(given.folder / f"part{seed}/rows.jsonl", [QUESTION | {"image": "a.png"}])
        (given.folder / f"part{seed}/a.png").write_bytes(vision.png(seed))
    problems = given.rows("grpo", f"'{given.folder}/part*/rows.jsonl'")
    assert [pixels(problem.images) for problem in problems] == [pictures(1), pictures(2)]


def test_equal_files_in_two_working_directories_have_their_own_images(given, monkeypatch):
    for seed in (1, 2):
        write(given.folder / f"{seed}/rows.jsonl", [QUESTION | {"image": "a.png"}])
        (given.folder / f"{seed}/a.png").write_bytes(vision.png(seed))
        monkeypatch.chdir(given.folder / str(seed))
        assert pixels(given.rows("grpo", "rows.jsonl")[0].images) == pictures(seed)


def test_the_cells_of_a_table_have_a_path_a_list_or_nothing(given):
    with (path := given.folder / "rows.csv").open("w", newline="") as file:
        cells = [" 1.png", '["2.png", "3.png"]', "", "[]", data_url(0)]
        csv.writer(file).writerows([["prompt", "answer", "image"], *(["how?", "1", cell] for cell in cells)])
    found = [pixels(problem.images) for problem in given.rows("grpo", path)]
    assert found == [pictures(1), pictures(2, 3), [], [], pictures(0)]


def hub_rows():
    columns = {"prompt": ["how?"] * 3, "answer": ["1"] * 3, "image": [vision.picture(1), None, None]}
    columns["images"] = [[], [vision.picture(2), vision.picture(3)], None]
    features = dict.fromkeys(QUESTION, datasets.Value("string"))
    features |= {"image": datasets.Image(), "images": datasets.List(datasets.Image())}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.mark.parametrize("container", ["parquet", "saved", "hub", "dataset", "transformed", "list"])
def test_the_hubs_layout_is_read_from_any_container(given, container, monkeypatch):
    rows = hub_rows()
    if container == "parquet":
        rows.to_parquet(given.folder / "rows.parquet")
        prepared = given.prepared("grpo", given.folder / "rows.parquet")
    elif container == "saved":
        rows.save_to_disk(given.folder / "saved")
        prepared = given.prepared("grpo", given.folder / "saved")
    elif container == "hub":
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
        prepared = given.prepared("grpo", "null", "data.train.dataset_name=someone/shapes")
    else:
        rows = {"dataset": rows, "transformed": rows.with_transform(dict), "list": list(rows)}[container]
        prepared = from_python(given, "grpo", rows)
    assert [pixels(problem.images) for problem in prepared.train] == [pictures(1), pictures(2, 3), []]
    assert prepared.training_sets[0].summary.describe() == ["2 with images"]


def test_parts_that_arrow_has_filled_with_nulls_keep_their_meaning(given):
    carried = {"type": "image", "image": {"bytes": vision.png(2), "path": "gone.png"}}
    rows = [asking(IMAGE, text("how?")) | {"image": vision.png(1)}, asking(text("how?"), carried)]
    pq.write_table(pa.Table.from_pylist(rows), given.folder / "rows.parquet")
    found = [pixels(problem.images) for problem in given.rows("grpo", given.folder / "rows.parquet")]
    assert found == [pictures(1), pictures(2)]


def test_python_rows_take_bytes_paths_and_pil_images_anywhere(given):
    rows = [QUESTION | {"image": image} for image in (vision.png(1), given.folder / "1.png", vision.picture(1))]
    rows.append({"prompt": [vision.user(vision.picture(1), "how?")], "answer": "1"})
    assert [pixels(problem.images) for problem in from_python(given, "grpo", rows).train] == [pictures(1)] * 4


def test_a_processor_gets_and_returns_pil_images(given):
    code = given.folder / "code.py"
    code.write_text("def turn(row):\n    return row | {'image': row['image'].rotate(180), 'images': None}\n")
    prepared = from_python(given, "grpo", hub_rows().select([0]), f"data.train.processor={code}:turn")
    assert pixels(prepared.train[0].images) == [vision.picture(1).rotate(180).tobytes()]


def test_image_key_names_another_column_also_for_validation_rows(given):
    validation = write(given.folder / "validation.jsonl", [QUESTION | {"chart": "2.png"}])
    rows = [QUESTION | {"chart": "1.png"}, QUESTION]
    prepared = given.prepared("grpo", rows, "data.train.image_key=chart", f"data.validation.data_path={validation}")
    assert [pixels(row.images) for row in (*prepared.train, *prepared.validation)] == [pictures(1), [], pictures(2)]
    with pytest.raises(UserError, match=r"line 1 has 'chart'.*data.train.image_key"):
        given.rows("grpo", rows)
    with pytest.raises(UserError, match=r"image_key=fille names no column.*Did you mean file"):
        given.rows("grpo", [QUESTION | {"file": "1.png"}], "data.train.image_key=fille")


@pytest.mark.parametrize("command", ROWS)
def test_an_image_may_be_the_whole_prompt_and_a_template_may_place_it(given, command):
    row = ROWS[command] | {"prompt": "", "image": "1.png"}
    for template, parts in ((None, []), ("{}what<image>", ["what"])):
        [converted] = given.rows(command, [row], data={"prompt_template": template})
        ids = converted.tokens if command == "grpo" else converted.ids
        expected = given.expected([vision.user(*parts, vision.picture(1))], add_generation_prompt=True)
        assert ids.tolist()[: len(expected)] == expected


@pytest.mark.parametrize(
    ("command", "row", "message"),
    [
        ("grpo", QUESTION | {"image": "gone.png"}, r"cannot read the image .*gone.png \(No such file"),
        ("grpo", QUESTION | {"image": "rows.jsonl"}, "no JPEG, PNG or WebP"),
        ("grpo", QUESTION | {"image": data_url(1)[:300]}, "broken image|data URL"),
        ("grpo", QUESTION | {"image": 7}, "has 7 as an image"),
        ("grpo", QUESTION | {"image": {"file": "1.png"}}, "as an image. Give a path"),
        ("grpo", QUESTION | {"images": "['1.png']"}, "as Python prints a list"),
        ("grpo", QUESTION | {"image": "1.png", "images": ["2.png"]}, "'image', but that is not its image column"),
        ("grpo", QUESTION | {"image": "1.png", "videos": ["a.mp4"]}, "video and audio are not supported"),
        ("grpo", asking({"type": "video", "video": "a.mp4"}), "Video and audio are not supported"),
        ("grpo", asking(IMAGE, text("how?")), "0 images, but marks 1 place"),
        ("sft", QUESTION | {"prompt": "<image><image>", "image": "1.png"}, "1 image, but marks 2 places"),
        ("sft", QUESTION | {"prompt": IMAGE_MARK}, "U.FDD3"),
        ("sft", QUESTION | {"prompt": IMAGE_MARK + "<image>", "image": "1.png"}, "U.FDD3"),
        ("sft", {"prompt": "a", "completion": [turn("assistant", [IMAGE])], "image": "1.png"}, "writes only text"),
        ("sft", {"text": "a cat", "image": "1.png"}, "is read as a document"),
        ("sft", {"input_ids": [5, 6], "image": "1.png"}, "is read as token ids"),
        ("sft", {"input_ids": [5, "placeholder"]}, "stands for an image"),
        ("dpo", {"chosen": "a b", "rejected": "a c", "image": "1.png"}, "is read as two plain texts"),
        ("dpo", {"chosen_ids": [5, 6], "rejected_ids": [5, "placeholder"]}, "stands for an image"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(given, command, row, message):
    placeholder = json.loads((given.folder / given.model / "config.json").read_text())["image_token_index"]
    row = json.loads(json.dumps(row).replace('"placeholder"', str(placeholder)))
    with pytest.raises(UserError, match=f"rows.jsonl, line 2.*({message})"):
        given.rows(command, [ROWS[command], row])


@pytest.mark.parametrize("command", ROWS)
def test_a_text_model_refuses_images_and_says_what_reads_them(inputs, command):
    (inputs.folder / "1.png").write_bytes(vision.png(1))
    for columns in ({"image": "1.png"}, {"prompt": [turn("user", [{"type": "image", "image": "1.png"}])]}):
        with pytest.raises(UserError, match=r"line 1.*reads only text.*policy.model_name"):
            inputs.prepared(command, [ROWS[command] | columns])


def test_a_text_model_passes_images_to_the_users_reward(character_model, tmp_path):
    rows = [QUESTION | {"image": "gone.png"}, QUESTION | {"image": vision.picture(1)}]
    overrides = ["env.reward=mine.py:score", "data.allow_unused_columns=true"]
    path, picture = from_python(ImageInputs(character_model, tmp_path), "grpo", rows, *overrides).train
    assert path.row.columns["image"] == "gone.png"
    assert picture.row.columns["image"].open().tobytes() == pictures(1)[0] and not picture.images


def test_an_empty_image_key_leaves_a_column_named_image_to_the_users_code(given):
    overrides = ["env.reward=mine.py:score", "data.allow_unused_columns=true", "data.train.image_key=''"]
    [problem] = given.rows("grpo", [QUESTION | {"image": "python:3.12"}], *overrides)
    assert problem.row.columns["image"] == "python:3.12" and not problem.images


@pytest.mark.parametrize("kind", ["env.environment=mine.py:Env", "env.agent=mine.py:agent"])
def test_the_rows_of_episodes_keep_their_images(given, kind):
    job = compose(ALGORITHMS["grpo"], given.overrides([QUESTION | {"image": data_url(1)}], kind))
    program = Description(tools=None, has_get_reward=True, needed_columns={})
    [problem] = load_problems(job, ModelInfo.open(job.policy), programs={"data.train": program}).train
    image = Image.from_bytes(vision.png(1), "test")
    assert problem.row.columns["image"] == image and not problem.images
    if "environment" in kind:
        assert problem.conversation.messages == [turn("user", IMAGE_MARK + "how?", images=[image])]


def test_plain_rows_have_pil_images_if_the_model_takes_them(given):
    data = compose(ALGORITHMS["sft"], given.overrides([{"images": ["1.png"], "label": True}])).data
    [row] = prepare(data, lambda _: PlainRowConverter(model_takes_images=True)).train
    assert isinstance(row["images"][0], PIL.Image.Image) and row["images"][0].tobytes() == pictures(1)[0]
    assert list(prepare(data, lambda _: PlainRowConverter()).train) == [{"images": ["1.png"], "label": True}]


def test_a_batch_has_each_sequences_images_beside_text_rows(given):
    given.model = vision.save_model(given.folder / "model", "gemma3")  # LLaVA cannot be a reward model
    rows = [PAIR | {"images": ["1.png", "2.png"]}, PAIR]
    sides = {
        side: [turn("user", [{"type": "image", "image": f"{seed}.png"}]), turn("assistant", "1")]
        for seed, side in enumerate(("chosen", "rejected"))
    }
    for command in ("dpo", "rm"):
        job = compose(ALGORITHMS[command], given.overrides([*rows, sides]))
        batch = pair_batch(list(load_rows(job, ModelInfo.open(job.policy)).train))
        assert list(map(pixels, batch.images)) == [pictures(1, 2), pictures(1, 2), [], [], pictures(0), pictures(1)]
    batch = to_batch(given.rows("sft", [QUESTION, {"text": "abc"}, QUESTION | {"image": "3.png"}]))
    assert list(map(pixels, batch.images)) == [[], pictures(3), []]


def test_dpo_keeps_reference_logprobs_apart_for_pairs_that_differ_in_their_image(given):
    pairs = given.rows("dpo", [PAIR | {"image": image} for image in ("1.png", "2.png", data_url(1))])
    assert _hash(pairs[0]) == _hash(pairs[2]) != _hash(pairs[1])


@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_truncation_keeps_an_image_whole_or_leaves_it_out(given, command):
    opening = [turn("user", "<image>a"), turn("assistant", "b")]
    rest = [turn("user", "<image>c"), turn("assistant", "d")]
    row = {"messages": opening + rest}
    if command == "dpo":
        row = {"chosen": opening + rest, "rejected": [opening[0], turn("assistant", "e"), *rest]}
    row["images"] = ["1.png", "2.png"]
    whole = given.rows(command, [row])[0].sequences()[0]
    start = (whole.ids == whole.images[0][0].placeholder_id).nonzero()[0][PLACEHOLDERS]
    end = start + PLACEHOLDERS
    for limit, length, seeds in ((start, start, [1]), (end - 1, start, [1]), (end, end, [1, 2])):
        cut = given.rows(command, [row], "data.overlong=truncate", f"policy.max_total_sequence_length={limit}")
        assert cut[0].sequences()[0].ids.tolist() == whole.ids[:length].tolist()
        assert pixels(to_batch(cut).images[0]) == pictures(*seeds)


@pytest.mark.parametrize("command", ROWS)
def test_rows_are_duplicates_if_their_images_have_the_same_pixels(given, command):
    vision.picture(1).save(given.folder / "copy.webp", lossless=True)
    validation = [ROWS[command] | {"image": image} for image in ("copy.webp", data_url(1), "2.png")]
    path = write(given.folder / "validation.jsonl", validation)
    for settings in ([], ["data.validation.system_prompt=a"]):  # sets that are read alike, and sets that are not
        rows = [ROWS[command] | {"image": "1.png"}]
        [kept] = given.prepared(command, rows, f"data.validation.data_path={path}", *settings).validation
        assert pixels(kept.images if command == "grpo" else kept.images[0]) == pictures(2)


def test_the_digest_for_resuming_follows_the_images_and_not_their_paths(given):
    def digest(image):
        return given.prepared("sft", [QUESTION | {"image": image}]).training_sets[0].summary.digest

    assert digest("1.png") == digest(data_url(1)) != digest("2.png")


def test_the_cache_is_used_until_an_image_or_the_processor_changes(given, monkeypatch):
    conversions = []
    convert = cache._convert_source
    monkeypatch.setattr(cache, "_convert_source", lambda *arguments: conversions.append(convert(*arguments)))
    given.model = shutil.copytree(given.model, given.folder / "model")
    rows = [QUESTION | {"images": ["1.png", data_url(2)]}]

    def read(*overrides):
        return pixels(given.rows("grpo", rows, *overrides)[0].images), len(conversions)

    assert read() == read() == (pictures(1, 2), 1)
    (given.folder / "1.png").write_bytes(vision.png(3))
    assert read() == (pictures(3, 2), 2)
    [stored] = (given.folder / "cache/images").glob("*/*")
    stored.write_bytes(b"damaged")
    assert read() == read() == (pictures(3, 2), 3)
    assert read("policy.processor_kwargs.do_normalize=false")[1] == 4
    with (given.model / "processor_config.json").open("a") as file:
        file.write("\n")
    assert read()[1] == 5
    (given.folder / "1.png").unlink()
    with pytest.raises(UserError, match="line 1: cannot read the image"):
        read()


def test_text_rows_do_not_load_the_processor(given, monkeypatch):
    monkeypatch.setattr(ImageProcessor, "_processor", property(lambda _: pytest.fail("it was loaded")))
    assert not given.rows("sft", [QUESTION | {"prompt": "<image>", "image": None}])[0].images


@pytest.mark.slow
def test_child_processes_convert_images_alike(given, monkeypatch):
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 0)
    monkeypatch.setattr(cache, "_CHUNK_ROWS", 1)
    rows = [QUESTION | {"image": image} for image in (vision.picture(0), vision.picture(1), given.folder / "2.png")]
    found = [pixels(example.images[0]) for example in from_python(given, "sft", rows).train]
    assert found == [pictures(0), pictures(1), pictures(2)]


@pytest.fixture
def server(monkeypatch):
    """A server on loopback. Its `asked` lists the paths that were requested."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            self.send_response(404 if self.path == "/gone" else 200)
            self.end_headers()
            try:
                self.wfile.write(vision.png(1))
                while self.path in ("/endless", "/slow"):
                    self.wfile.write(bytes(2**20 if self.path == "/endless" else 1))
                    time.sleep(0.05 * (self.path == "/slow"))
            except ConnectionError:
                pass

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked = []
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_a_url_is_fetched_only_when_asked_and_only_once(given, server):
    part = {"type": "image_url", "image_url": {"url": f"{server.url}/b.png"}}
    rows = [QUESTION | {"image": f"{server.url}/a.png"}, asking(part)]
    for row in rows:
        with pytest.raises(UserError, match=r"line 1.*data.fetch_image_urls=true"):
            given.rows("grpo", [row])
    assert not server.asked
    for _ in range(2):
        assert [pixels(row.images) for row in given.rows("grpo", rows, "data.fetch_image_urls=true")] == [
            pictures(1)
        ] * 2
    assert server.asked == ["/a.png", "/b.png"]


@pytest.mark.parametrize(("path", "message"), [("gone", "404"), ("endless", "more than 64 MiB"), ("slow", "took over")])
def test_a_download_has_limits(given, server, monkeypatch, path, message):
    if path == "slow":
        monkeypatch.setattr(image_urls, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        given.rows("grpo", [QUESTION | {"image": f"{server.url}/{path}"}], "data.fetch_image_urls=true")


@pytest.mark.parametrize(
    "result",
    [
        [{"type": "image", "url": "https://example.org/cat.png", "title": "cat"}],
        {"type": "image", "title": "cat"},
        {"type": "image", "path": "1.png", "size": 3},
        [{"type": "image", "image": "1.png"}, {"title": "cat"}],
    ],
)
def test_a_recorded_tools_json_stays_text(given, result):
    messages = [turn("user", "how?"), turn("tool", result) | {"images": False}]
    [problem] = from_python(given, "grpo", [{"prompt": messages, "answer": "1"}]).train
    assert problem.prompt[1] == turn("tool", json.dumps(result)) and not problem.images


def test_a_recorded_tools_result_may_mix_bare_texts_and_images():
    message = read_message(turn("tool", ["a shot", {"type": "image", "image": vision.png(1)}]), "row")
    assert message["content"] == "a shot" + IMAGE_MARK and len(message["images"]) == 1


def test_images_in_a_column_that_nothing_reads_are_left_alone(given):
    trace = [turn("user", [{"type": "image_url", "image_url": {"url": "https://example.org/cat.png"}}])]
    [problem] = from_python(given, "grpo", [QUESTION | {"trace": trace}]).train
    assert problem.row.columns["trace"] == trace


def test_a_column_named_image_that_holds_something_else_gets_the_remedy(given):
    with pytest.raises(UserError, match=r'cannot read the image.*set data\.train\.image_key=""'):
        from_python(given, "grpo", [QUESTION | {"image": "python:3.12-slim"}])
