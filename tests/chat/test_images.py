"""Conversations with images, under templates of the shapes that image-text models publish."""

import json
import shutil
from itertools import groupby

import pytest
from transformers import AutoProcessor, AutoTokenizer

from nemo_rl.base.image import Image
from nemo_rl.chat.conversation import encode_prompt
from nemo_rl.chat.images import IMAGE_MARK
from nemo_rl.chat.messages import Conversation
from nemo_rl.chat.rendering import EpisodeRenderer, sanitize_text
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import PLAIN_TEMPLATE
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.examples import to_batch
from nemo_rl.errors import UserError
from nemo_rl.policy.config import PolicyConfig
from tests.support import vision
from tests.support.image_rows import ImageInputs, pictures, pixels
from tests.support.inputs import turn

IMAGE = {"type": "image"}
PROMPT = "{% if add_generation_prompt %}a:{% endif %}"
PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
TEXT_OR_PARTS = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
# Each has the traits of a published template, and writes the marker of the tiny LLaVA.
TEMPLATES = {
    # Only lists of parts, images before all text, a space after each text, tags of generation, and no end token.
    "llava": "{% for m in messages %}{{ m.role[0] }}: "
    "{% for p in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\\n' }}{% endfor %}"
    "{% for p in m.content | selectattr('type', 'equalto', 'text') %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ p.text + ' ' }}{% endgeneration %}{% else %}{{ p.text + ' ' }}{% endif %}{% endfor %}"
    "{% endfor %}" + PROMPT,
    # Only lists of parts, and a header that depends on the first part.
    "smolvlm": "<s>{% for m in messages %}{{ m.role[0] }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    + PARTS
    + "</s>{% endfor %}"
    + PROMPT,
    # A default system message, and images that are numbered.
    "qwen": "{% set n = namespace(count=0) %}{% if messages[0].role != 'system' %}s:help</s>{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' or 'image' in p %}{% set n.count = n.count + 1 %}"
    "{{ n.count }}=<image>{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}" + PROMPT,
    # Each text is trimmed, roles must alternate, and the system's text goes into the first turn.
    "gemma": "<s>{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages[1 if system else 0:] %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('alternate') }}{% endif %}{{ m.role[0] }}:"
    "{% if loop.first and system %}{{ system if system is string else system[0].text }}+{% endif %}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}</s>{% endfor %}" + PROMPT,
}
TEXT_ONLY = "<s>{% for m in messages %}{{ m.role[0] + ':' + m.content }}</s>{% endfor %}" + PROMPT


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: vision.save_model(tmp_path_factory.mktemp(family), family) for family in vision.FAMILIES}


@pytest.fixture
def given(models, tmp_path):
    return ImageInputs(models["llava"], tmp_path)


def dialogue():
    """Its images, of the seeds 0 to 3, stand first, in the middle, last and alone."""
    first, second, third, fourth = (vision.picture(seed, 16 + 8 * seed, 16) for seed in range(4))
    return [
        turn("system", "be"),
        vision.user(first, "one ", second, " two"),
        turn("assistant", "12"),
        vision.user("three", third),
        turn("assistant", "34"),
        vision.user(fourth),
        turn("assistant", "56"),
        turn("user", "four"),
        turn("assistant", "78"),
    ]


def as_row(messages, folder):
    """Save the PIL images of some messages, and return the row that names their files."""
    paths = []

    def save(picture):
        paths.append(folder / f"saved{len(paths)}.png")
        picture.save(paths[-1])
        return paths[-1].name

    return json.loads(json.dumps({"messages": messages}, default=save))


def shown(given, sequence):
    """A sequence as text, with its targets in brackets, and # for each placeholder."""
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    tokens = [token.replace("<image>", "#") for token in tokenizer.convert_ids_to_tokens(sequence.ids.tolist())]
    runs = groupby(zip(tokens, sequence.mask, strict=True), key=lambda pair: pair[1])
    return "".join(
        ("[{}]" if is_target else "{}").format("".join(token for token, _ in run)) for is_target, run in runs
    )


def targets(given, sequence):
    return AutoTokenizer.from_pretrained(given.model).decode(sequence.ids[sequence.mask])


def with_templates(given, tokenizer, processor=None):
    """Use a copy of the model with these published templates."""
    given.model = shutil.copytree(given.model, given.folder / "model")
    (given.model / "chat_template.jinja").unlink()
    settings = json.loads((given.model / "tokenizer_config.json").read_text()) | {"chat_template": tokenizer}
    (given.model / "tokenizer_config.json").write_text(json.dumps(settings))
    if processor:
        (given.model / "chat_template.json").write_text(json.dumps({"chat_template": processor}))


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_tokens_are_those_of_the_familys_processor(models, tmp_path, family):
    given = ImageInputs(models[family], tmp_path)
    messages = dialogue()
    row = as_row(messages, tmp_path)
    [example] = given.rows("sft", [row])
    assert example.ids.tolist() == given.expected(messages)
    assert targets(given, example) == "12</s>34</s>56</s>78</s>"
    [problem] = given.rows("grpo", [row], "policy.generation.max_new_tokens=4")
    assert problem.tokens.tolist() == given.expected(messages[:-1], add_generation_prompt=True)

    [everything] = given.rows("sft", [row], "sft.unmask_all=true")
    batch = to_batch([everything])
    placeholders = ModelInfo.open(PolicyConfig(model_name=given.model)).placeholder_ids
    assert batch.mask.tolist()[1:] == [token not in placeholders for token in example.ids.tolist()[1:]]


def test_processor_kwargs_decide_the_tokens(models, tmp_path):
    given = ImageInputs(models["idefics3"], tmp_path)
    [example] = given.rows("sft", [as_row(dialogue(), tmp_path)], "policy.processor_kwargs.do_image_splitting=false")
    assert example.ids.tolist() == given.expected(dialogue(), do_image_splitting=False) != given.expected(dialogue())


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("llava", " 12  34  56  78 "),
        ("smolvlm", " 12</s> 34</s> 56</s> 78</s>"),
        ("qwen", "12</s>34</s>56</s>78</s>"),
        ("gemma", "12</s>34</s>56</s>78</s>"),
    ],
)
def test_published_shapes_of_template_give_the_processors_tokens_and_learn_the_answers(given, name, learned):
    with_templates(given, tokenizer=None, processor=TEMPLATES[name])
    messages = dialogue()
    row = as_row(messages, given.folder)
    text_messages = [turn("user", "one"), turn("assistant", "12")]
    example, text_example = given.rows("sft", [row, {"messages": text_messages}])
    assert example.ids.tolist() == given.expected(messages)
    assert text_example.ids.tolist() == given.expected(text_messages)
    assert targets(given, example) == learned
    assert learned.startswith(targets(given, text_example)) and "12" in targets(given, text_example)
    [last] = given.rows("sft", [row], "sft.only_unmask_final=true")
    assert learned.endswith(targets(given, last)) and "56" not in targets(given, last)
    [problem] = given.rows("grpo", [row], "policy.generation.max_new_tokens=4")
    assert problem.tokens.tolist() == given.expected(messages[:-1], add_generation_prompt=True)


def test_a_template_that_takes_only_parts_still_shows_its_end_token(given):
    with_templates(given, tokenizer=TEMPLATES["smolvlm"])
    assert ModelInfo.open(PolicyConfig(model_name=str(given.model))).encoder.turn_ends.stops == ("</s>",)


def test_images_get_the_processors_template_unless_the_user_has_chosen_one(given):
    with_templates(given, tokenizer=TEXT_ONLY, processor=TEMPLATES["qwen"])
    rows = [{"prompt": "x", "answer": "y", "image": "1.png"}, {"prompt": "x", "answer": "y"}]
    with_image, text = given.rows("sft", rows)
    assert shown(given, with_image) == "s:help</s>u:1=####x</s>a:[y</s>]"
    assert shown(given, text) == "<s>u:x</s>a:[y</s>]"
    with_image, _ = given.rows("sft", rows, policy={"tokenizer": {"chat_template": TEXT_ONLY}})
    assert shown(given, with_image) == "<s>u:####x</s>a:[y</s>]"


@pytest.mark.parametrize(
    "result", ["{{ m.content }}", "{{ m.content + '' }}", "{{ m.content if m.content is string }}"]
)
def test_a_tools_image_gets_through_a_template_that_reads_a_result_as_text(models, tmp_path, result):
    given = ImageInputs(models["qwen3_vl"], tmp_path)
    template = vision.template(vision.QWEN_MARKER)
    call = "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
    whole = template.replace("{% if m.content is string", call + "{% if m.content is string")
    as_text = whole.replace(
        "{% if m.content is string", "{% if m.role == 'tool' %}" + result + "{% elif m.content is string"
    )
    calls = [{"function": {"name": "zoom", "arguments": {}}}]
    result_parts = [{"type": "text", "text": "see"}, {"type": "image", "image": "1.png"}]
    messages = [turn("user", "x"), turn("assistant", "", tool_calls=calls), turn("tool", result_parts)]
    rows = [{"messages": [*messages, turn("assistant", "y")]}]
    [expected], [found] = (
        given.rows("sft", rows, policy={"tokenizer": {"chat_template": t}}) for t in (whole, as_text)
    )
    assert found.tokens.tolist() == expected.tokens.tolist() and pixels(found.images[0]) == pictures(1)


@pytest.mark.parametrize(("family", "marker"), [("qwen2_5_vl", vision.QWEN_MARKER), ("gemma3", "<start_of_image>")])
def test_without_a_template_an_image_has_the_tokens_that_the_model_expects_around_it(models, tmp_path, family, marker):
    given = ImageInputs(models[family], tmp_path)
    with_templates(given, tokenizer=None)
    [example] = given.rows("sft", [{"prompt": "x", "answer": "y", "image": "1.png"}])
    expected = AutoProcessor.from_pretrained(given.model)(images=vision.picture(1), text=f"{marker}x\ny</s>")
    assert example.ids.tolist() == list(expected["input_ids"][0])


def test_a_template_that_loses_an_image_is_refused(given):
    template = "{% for m in messages %}{% if loop.revindex < 3 %}" + TEXT_OR_PARTS + "</s>{% endif %}{% endfor %}"
    row = {"messages": [turn("user", [IMAGE]), turn("assistant", "1"), turn("user", "x"), turn("assistant", "2")]}
    with pytest.raises(UserError, match=r"writes 0 of the 1 images of .*line 1"):
        given.rows(
            "sft",
            [row | {"image": "1.png"}],
            "sft.only_unmask_final=true",
            policy={"tokenizer": {"chat_template": template}},
        )


def test_branches_have_the_images_up_to_their_end(given):
    forgets_answers = (
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' and not loop.last %}"
        "{{ m.content.split('</think>')[-1] }}{% else %}" + TEXT_OR_PARTS + "{% endif %}</s>{% endfor %}" + PROMPT
    )
    answers = [turn("assistant", f"<think>hm</think>{number}") for number in (1, 2)]
    row = {"messages": [turn("user", "<image>x"), answers[0], turn("user", "<image>"), answers[1]]}
    settings = {"tokenizer": {"chat_template": forgets_answers}}
    batch = to_batch(examples := given.rows("sft", [row | {"images": ["1.png", "2.png"]}], policy=settings))
    assert list(map(pixels, batch.images)) == [pictures(1), pictures(1, 2)]
    assert all("hm" in targets(given, sequence) for sequence in examples[0].sequences())


def test_a_message_of_weight_0_is_left_out_with_all_its_parts(given):
    messages = [turn("user", "<image>x<image>y", weight=0), turn("assistant", "1"), turn("user", "z<image>")]
    [example] = given.rows("sft", [{"messages": messages, "images": ["1.png"] * 3}], "sft.unmask_all=true")
    assert shown(given, example) == "<s>[u:]####x####y[</s>a:1</s>u:z]####[</s>]"


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("template", [None, PLAIN_TEMPLATE], ids=["published", "plain"])
def test_text_never_becomes_a_placeholder(models, tmp_path, family, template):
    given = ImageInputs(models[family], tmp_path)
    model = ModelInfo.open(PolicyConfig(model_name=given.model))
    spelt = "".join(model.tokenizer.convert_ids_to_tokens(list(model.placeholder_ids)))
    messages = [turn(role, f"x{spelt}") for role in ("system", "user", "assistant", "tool", "assistant")]
    shown_image = turn("user", [{"type": "image", "image": "1.png"}])
    rows = [{"messages": messages}, {"text": f"x{spelt}"}, {"messages": [messages[0], shown_image, *messages[1:]]}]
    rows.append({"messages": [shown_image, turn("assistant", "x")]})
    settings = {"policy": {"tokenizer": {"chat_template": template}}}
    examples = given.rows("sft", rows, "data.join_documents=false", "data.overlong=truncate", **settings)
    examples += given.rows("dpo", [{"chosen": f"x{spelt}1", "rejected": f"x{spelt}2"}], **settings)
    counts = [sum(token in model.placeholder_ids for token in example.ids) for example in examples]
    assert counts == [0, 0, counts[3], counts[3], 0] and counts[3]


def with_image(role, text, seed):
    return turn(role, text, images=[Image.from_bytes(vision.png(seed, 16 + 8 * (seed % 3)), "test")])


@pytest.mark.parametrize(
    "template", [None, TEMPLATES["qwen"].replace("<image>", vision.QWEN_MARKER)], ids=["a", "numbered"]
)
def test_an_episodes_prompts_are_those_of_the_whole_conversation(models, template):
    encoder = ModelInfo.open(PolicyConfig(model_name=models["qwen3_vl"], tokenizer={"chat_template": template})).encoder
    renderer = EpisodeRenderer(encoder, stand_in=lambda message: message)
    messages = [turn("user", "x")]
    for number in range(40):
        whole = Template.of(encoder, Conversation(messages), "test").render(add_generation_prompt=True)
        assert renderer.render(Conversation(messages)) == whole
        has_image = number > 11 and number % 4 != 1
        reply = with_image("user", f"{number}{IMAGE_MARK}", number) if has_image else turn("user", "x")
        messages = [*messages, turn("assistant", "y"), reply]
    assert len(encode_prompt(encoder, Conversation(messages), "test").images) == 21


def test_sanitizing_keeps_only_the_marks_of_images():
    real = with_image("user", f"{IMAGE_MARK}\ud800", 0)
    spelt = turn("user", IMAGE_MARK, images=["a.png"])
    assert [message["content"] for message in sanitize_text([real, spelt])] == [f"{IMAGE_MARK}\ufffd", "\ufffd"]
