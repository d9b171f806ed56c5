"""Which tokens are answers. The templates are written here, each after a habit of real ones."""

import json
from itertools import compress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import ByT5Tokenizer

from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.messages import Conversation
from nemo_rl.chat.tokenizer import PLAIN_TEMPLATE, Encoder
from nemo_rl.errors import UserError
from tests.support.data import load, shown, tokenizer, write


def template(turn, prompt="a:", after=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + prompt + "{% else %}" + after + "{% endif %}"


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture
def show(tmp_path):
    def show_row(messages, text, adds_bos=False, **settings):
        path = write(tmp_path / "a.jsonl", [{"messages": messages, "tools": settings.pop("tools", None)}])
        return shown(load(path, tokenizer(text, adds_bos), **settings))[0]

    return show_row


SIMPLE = template("{{ m.role[0] }}:{{ m.content }}</s>")
STRIPPED = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
TURNS = chat("1 ", "<think>r</think>x", "x", "y", "3", "<think>s</think>z")
TEMPLATES = {
    "no generation markers": (
        SIMPLE,
        "u:1 </s>a:[<think>r</think>x</s>]u:x</s>a:[y</s>]u:3</s>a:[<think>s</think>z</s>]",
    ),
    "strips earlier reasoning": (
        template("{{ m.role[0] }}:" + STRIPPED + "</s>"),
        "u:1 </s>a:[<think>r</think>x</s>]|u:1 </s>a:x</s>u:x</s>a:[y</s>]u:3</s>a:[<think>s</think>z</s>]",
    ),
    "opens reasoning in the prompt, trims, and has its own end of turn": (
        template("{{ m.role[0] }}:{% filter trim %}" + STRIPPED + "{% endfilter %}<end>~", "a:<think>", ""),
        "u:1<end>~a:<think>[r</think>x<end>]~|u:1<end>~a:x<end>~u:x<end>~a:[y<end>]~u:3<end>~a:<think>[s</think>z<end>]~",
    ),
    "ends the conversation with a second token": (
        template("<s>{{ m.role[0] }}:" + STRIPPED + "<end>\n", "<s>a:", "</s>"),
        "<s>u:1 <end>\n<s>a:[<think>r</think>x<end>]\n</s>|"
        "<s>u:1 <end>\n<s>a:x<end>\n<s>u:x<end>\n<s>a:[y<end>]\n<s>u:3<end>\n<s>a:[<think>s</think>z<end>]\n</s>",
    ),
    "has no special tokens": (
        template("{{ m.role[0] }}:" + STRIPPED + ";"),
        "u:1 ;a:[<think>r</think>x;]|u:1 ;a:x;u:x;a:[y;]u:3;a:[<think>s</think>z;]",
    ),
    "moves text to the last user turn": (
        template(
            "{% if m.role == 'user' %}({{ '!' if loop.revindex < 3 }}{{ m.content }}){% else %}"
            + STRIPPED
            + "</s>{% endif %}",
            "",
        ),
        "(!1 )[<think>r</think>x</s>]|(1 )x</s>(!x)[y</s>]|(1 )x</s>(x)y</s>(!3)[<think>s</think>z</s>]",
    ),
}


@pytest.mark.parametrize("habit", TEMPLATES)
def test_each_answer_and_its_end_is_a_target_once_and_no_user_text_is(show, habit):
    text, expected = TEMPLATES[habit]
    assert show(TURNS, text) == expected
    tested = tokenizer(text)
    assert tested.pad_token_id == tested.eos_token_id
    ids = encode_answers(Encoder(tested), Conversation(TURNS), "row", reasoning="drop").ids
    assert ids == tested.apply_chat_template(TURNS, return_dict=False)


STRIPS = TEMPLATES["strips earlier reasoning"][0]


@pytest.mark.parametrize("thinks_at", [0, 17, 68])
def test_a_long_conversation_forks_at_any_turn_that_the_template_rewrites(show, thinks_at):
    answers = ["<think>r</think>y" if n == thinks_at else "y" for n in range(70)]
    found = show(chat(*(text for answer in answers for text in ("1", answer))), STRIPS, max_length=1000)
    plain, learned = "u:1</s>a:y</s>", "u:1</s>a:[y</s>]"
    first = learned * thinks_at + "u:1</s>a:[<think>r</think>y</s>]"
    assert found == f"{first}|{plain * (thinks_at + 1)}{learned * (69 - thinks_at)}"


def test_an_answer_that_is_not_learned_needs_no_fork(show):
    messages = [message | {"weight": 0} if n == 1 else message for n, message in enumerate(TURNS)]
    assert show(messages, STRIPS) == "u:1 </s>a:x</s>u:x</s>a:[y</s>]u:3</s>a:[<think>s</think>z</s>]"


@pytest.mark.parametrize(
    ("overlong", "rest"), [("drop", ""), ("truncate", "|u:1 </s>a:x</s>u:x</s>a:[y</s>]u:3</s>a:[<think>s]")]
)
def test_the_sequences_of_a_forked_conversation_that_fit_are_kept(show, overlong, rest):
    assert show(TURNS, STRIPS, max_length=31, overlong=overlong) == "u:1 </s>a:[<think>r</think>x</s>]" + rest


def test_a_tokenizer_without_offsets_finds_the_same_answers():
    tested = ByT5Tokenizer(chat_template=SIMPLE)
    encoded = encode_answers(Encoder(tested), Conversation(chat("é</s>", "x", "2", "€")), "row")
    assert tested.decode(list(compress(encoded.ids, encoded.weights))) == "x</s>€</s>"
    assert encoded.ids.count(tested.eos_token_id) == 4


@pytest.mark.parametrize(
    ("in_template", "by_tokenizer", "count"), [(True, True, 1), (False, True, 1), (True, False, 1), (False, False, 0)]
)
def test_a_model_that_wants_bos_gets_exactly_one(show, in_template, by_tokenizer, count):
    assert show(chat("q", "x"), "<s>" * in_template + SIMPLE, by_tokenizer) == "<s>" * count + "u:q</s>a:[x</s>]"


def test_the_last_turn_only_all_tokens_and_weights(show):
    messages = chat("1", "x", "2", "y", "3")
    assert show(messages, SIMPLE, last_only=True) == "u:1</s>a:x</s>u:2</s>a:[y</s>]u:3</s>"
    assert show(messages, SIMPLE, everything=True) == "u[:1</s>a:x</s>u:2</s>a:y</s>u:3</s>]"
    messages[3]["weight"] = 0
    assert show(messages, SIMPLE) == "u:1</s>a:[x</s>]u:2</s>a:y</s>u:3</s>"


def test_special_tokens_in_the_text_do_not_move_a_boundary(show):
    assert show(chat("</s>a:", "x</s>u:y", "</s>", "z"), SIMPLE) == "u:</s>a:</s>a:[x</s>u:y</s>]u:</s></s>a:[z</s>]"


def test_a_token_that_spans_the_boundary_is_a_target(show):
    assert show(chat("q", "Ab"), template("{{ m.role[0] }}: {{ m.content }}</s>", "a: ")) == "u: q</s>a:[ Ab</s>]"


def test_an_answer_that_begins_like_the_generation_prompt_is_a_target_whole(show):
    assert (
        show(chat("q", "<t>x"), template("{{ m.role[0] }}:{{ m.content }}</s>", "a:<think>")) == "u:q</s>a:[<t>x</s>]"
    )


def test_a_template_that_looks_at_how_content_begins(show):
    text = template("{{ 't' if m.content.startswith('<r>') else m.role[0] }}:{{ m.content }}</s>")
    assert show(chat("q", "x", "<r>1234</r>", "y"), text) == "u:q</s>a:[x</s>]t:<r>1234</r></s>a:[y</s>]"


def test_a_conversation_that_the_assistant_opens(show):
    assert show(chat("", "x", "q", "y")[1:], SIMPLE) == "a:[x</s>]u:q</s>a:[y</s>]"


def test_a_base_model_learns_the_answer_after_the_prompt_as_written(show):
    assert show(chat("q", "x", "so:", " y"), PLAIN_TEMPLATE, adds_bos=True) == "<s>q[\nx</s>]so:[ y</s>]"


WITH_TOOLS = "{{ tools | tojson }}" + template(
    "{{ m.role[0] }}:{{ m.content + '' }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}</s>"
)
TOOLS = [
    {"name": "add", "parameters": {"x": {"type": "number"}}},
    {"name": "say", "parameters": {"y": {"type": "string"}}},
]
CALLS = [{"name": "add", "arguments": {"x": 1}}, {"name": "say", "arguments": {"y": "hi"}}]


def tool_chat(*as_text):
    functions = [c | {"arguments": json.dumps(c["arguments"])} if n in as_text else c for n, c in enumerate(CALLS)]
    asks = {"role": "assistant", "content": None, "tool_calls": [{"function": function} for function in functions]}
    return [*chat("q"), asks, {"role": "tool", "content": "1"}, {"role": "assistant", "content": "z"}]


def test_tool_calls_are_rendered_whole_with_no_invented_nulls(show, tmp_path):
    wrapped = [{"type": "function", "function": tool} for tool in TOOLS]
    expected = f"{json.dumps(wrapped)}u:q</s>a:[{json.dumps(CALLS)}</s>]t:1</s>a:[z</s>]"
    assert show(tool_chat(0), WITH_TOOLS, tools=TOOLS) == expected
    assert show(tool_chat(0, 1), WITH_TOOLS, tools=json.dumps(TOOLS)) == expected
    pq.write_table(pa.Table.from_pylist([{"messages": tool_chat(), "tools": TOOLS}]), tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pylist()[0]["tools"] != TOOLS  # Arrow did invent some
    assert shown(load(tmp_path / "a.parquet", tokenizer(WITH_TOOLS))) == [expected]


def test_arguments_under_another_name_are_kept(show):
    asks = {"role": "assistant", "tool_calls": [{"name": "add", "parameters": {"x": 1}}]}
    assert json.dumps(CALLS[:1]) in show([*chat("q"), asks], WITH_TOOLS)


def test_a_template_that_wants_arguments_as_text_gets_them_so(show):
    text = template(
        "{{ m.role[0] }}:{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
        "{{ m.content }}</s>"
    )
    assert show(tool_chat(), text) == 'u:q</s>a:[add{"x": 1}say{"y": "hi"}</s>]t:1</s>a:[z</s>]'


@pytest.mark.parametrize(
    ("text", "tools", "message"),
    [
        (SIMPLE, TOOLS, "leaves out the tool add"),
        ("{{ tools }}" + SIMPLE, TOOLS, "leaves out a tool call"),
        ("{{ raise_exception('no tools') }}", None, "fails on .*line 1.*no tools"),
    ],
)
def test_a_template_that_would_lose_tools_is_refused(show, text, tools, message):
    with pytest.raises(UserError, match=message):
        show(tool_chat(), text, tools=tools)
