"""What a row teaches, under small templates that each have a habit of real ones."""

import json
import tracemalloc
from string import printable

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.run.rows import describe, load_examples, load_problems
from tests.support import templates
from tests.support.data import write
from tests.support.templates import CHATML, NEXT_ROLE, OPENS_REASONING, READS_FIELD, RESULT_INSIDE, TWO_ENDS


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*names, text=""):
    return assistant(text, tool_calls=[{"name": name, "arguments": {"x": 1}} for name in names])


RESULT = {"role": "tool", "content": "7"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return templates.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def read(model, tmp_path):
    """Each row as text: special tokens in guillemets, and targets in brackets."""

    def rows(*rows, template=CHATML, overrides=(), kind=SFTJob):
        (tmp_path / "t.jinja").write_text(template)
        keys = [f"policy.model_name={model}", f"policy.tokenizer.chat_template={tmp_path / 't.jinja'}", *overrides]
        rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        job = compose(kind, [*keys, f"data.train.data_path={write(tmp_path / 'rows.jsonl', rows)}"])
        data = (load_examples if kind is SFTJob else load_problems)(job, ModelInfo.open(job.policy))
        describe(data)
        shown = [
            "|".join(templates.shown(sequence.ids, sequence.mask) for sequence in row.sequences())
            if kind is SFTJob
            else templates.shown(row.tokens)
            for row in data.train
        ]
        return shown[0] if len(shown) == 1 else shown

    return rows


def test_the_next_roles_token_is_a_target_where_it_ends_an_answer_or_a_call_the_last_one_too(read):
    assert read([user("1"), assistant("x"), user("2"), assistant("y")], template=NEXT_ROLE) == (
        "«user»1«assistant»[x«user»]2«assistant»[y«user»]"
    )
    assert read([user("1"), calls("f"), RESULT, calls("g")], template=NEXT_ROLE) == (
        "«user»1«assistant»[«call»f1«/call»«tool»]7«assistant»[«call»g1«/call»«tool»]"
    )


def test_an_end_token_that_also_ends_the_reasoning_does_not_cut_the_answer_short(read):
    assert read([user("1"), assistant("x"), user("2"), assistant("y", thinking="r")], template=TWO_ENDS) == (
        "u1«end»a[x«return»]|u1«end»ax«end»u2«end»a[r«end»y«return»]"
    )


def test_a_turn_that_the_template_opens_unasked_is_no_target(read):
    always = CHATML.replace("{% if add_generation_prompt %}", "{% if true %}")
    assert read([user("1"), assistant("x")], template=always) == "«start»u:1«end»\n«start»a:[x«end»]\n«start»a:"


def test_the_header_between_two_messages_of_the_assistant_is_no_target(read):
    assert (
        read([user("1"), assistant("x"), assistant("y")]) == "«start»u:1«end»\n«start»a:[x«end»]\n«start»a:[y«end»]\n"
    )


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": False}, {"loss_weight": 0}, {"training": "False"}, {"weight": 1, "loss": 0}]
)
def test_a_flag_keeps_a_turn_from_being_learned(read, flag):
    row = [user("1", **flag), assistant("x", **flag), user("2"), assistant("y", train=True)]
    assert read(row, template=NEXT_ROLE) == "«user»1«assistant»x«user»2«assistant»[y«user»]"
    everything = read(row, template=NEXT_ROLE, overrides=["sft.unmask_all=true"])
    assert everything == "«user»1[«assistant»]x«user»[2«assistant»y«user»]"


@pytest.mark.parametrize("flag", [{"weight": -1}, {"loss": "maybe"}, {"train_detail": [{"train": False}]}])
def test_a_flag_that_cannot_be_followed_is_refused(read, flag):
    with pytest.raises(UserError, match=f"message 2 of 'messages' has .*{next(iter(flag))}"):
        read([user("1"), assistant("x", **flag)])


PAIR = {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}}
WHOLE = [user("1"), assistant("x")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "1", "completion": "x", "label": False}, "'label' false.*Keep only the rows"),
        ({"prompt": "1", "completion": "x", "label": 0}, "'label' 0.*Keep only the rows"),
        ({"messages": WHOLE, "kto_tag": "False"}, "'kto_tag' false"),
        ({"messages": WHOLE, "images": ["a.png"]}, "'images'.*image-text model"),
        ({"question": "1", "answer": "x", "Audio": {"path": "a.wav"}}, "'Audio'.*Remove the row"),
        ({"messages": [*WHOLE, user("2")], **PAIR}, "preference pair.*output_key=chosen"),
        ({"prompt": "1", **PAIR}, "preference pair.*output_key=chosen"),
    ],
)
def test_a_row_that_means_something_else_than_an_example_is_refused_with_the_way_on(read, row, message):
    with pytest.raises(UserError, match=message):
        read(row)


def test_a_row_that_is_whole_without_its_other_columns_trains_and_they_are_named(read, capsys):
    row = {"messages": WHOLE, **PAIR, "label": True, "images": [], "id": 3}
    assert read(row, template=NEXT_ROLE) == "«user»1«assistant»[x«user»]"
    assert "Columns that are not read: chosen, rejected, label, id\n" in capsys.readouterr().out


@pytest.mark.parametrize("chosen", [PAIR["chosen"], "good", [user("1"), assistant("good")]])
def test_the_better_answer_of_a_pair_can_be_chosen(read, chosen):
    shown = read({"prompt": "1", "chosen": chosen}, template=NEXT_ROLE, overrides=["data.train.output_key=chosen"])
    assert shown == "«user»1«assistant»[good«user»]"


def test_a_problem_with_a_picture_is_refused_unless_the_picture_is_said_to_be_for_the_reward(read):
    row, for_reward = (
        {"prompt": "1", "answer": 1, "image": "a.png"},
        ["env.reward=mine.py:score", "data.allow_unused_columns=true"],
    )
    assert read(row, kind=GRPOJob, overrides=for_reward)
    for prompt, overrides in (("1", for_reward[1:]), ("<image>1", for_reward)):
        with pytest.raises(UserError, match="reads only text"):
            read(row | {"prompt": prompt}, kind=GRPOJob, overrides=overrides)


def test_template_arguments_take_effect_for_the_run_and_for_one_row(read):
    off, on = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (False, True))
    row, run_off = {"prompt": "1", "answer": "2"}, ["policy.tokenizer.chat_template_kwargs.enable_thinking=false"]
    thinks, answers = "«user»1«assistant»«think»", "«user»1«assistant»«/think»"
    settings = {"template": READS_FIELD, "kind": GRPOJob}
    assert read(row, row | off, **settings) == [thinks, answers]
    assert read(row, row | on, overrides=run_off, **settings) == [answers, thinks]
    assert read(row, template=READS_FIELD, overrides=run_off) == answers + "[2«end»]"
    assert read(row, template=READS_FIELD) == thinks + "[«/think»2«end»]"  # not from the cache


@pytest.mark.parametrize(("name", "message"), [("enable_thinkng", "is enable_thinking"), ("tokenize", "cannot set")])
def test_a_template_argument_without_an_effect_is_refused(read, name, message):
    with pytest.raises(UserError, match=message):
        read(WHOLE, template=READS_FIELD, overrides=[f"policy.tokenizer.chat_template_kwargs.{name}=false"])


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ([user("1"), calls("f", "f"), RESULT, RESULT, assistant("x")], TWO_ENDS, "leaves out a tool call"),
        ([user("1"), calls("f", text="so"), RESULT, assistant("x")], TWO_ENDS, "leaves out the text beside"),
        ([{"role": "system", "content": "a"}, *WHOLE], RESULT_INSIDE, "leaves out a message of the system"),
        ([user("1"), calls("f")], NEXT_ROLE.replace("c.function.arguments.values()", "[]"), "leaves out the arguments"),
    ],
)
def test_what_a_template_would_leave_out_is_refused(read, row, template, message):
    with pytest.raises(UserError, match=message):
        read(row, template=template)


def test_a_call_and_the_text_beside_it_are_targets_where_the_result_stands_between_them(read):
    row = [user("1"), calls("f", text="so"), RESULT, calls("g", text="and"), RESULT, assistant("x")]
    assert read(row, template=RESULT_INSIDE) == (
        "«user»1«assistant»[«call»f1«/call»«tool»]7;[so«end»«call»g1«/call»«tool»]7;[and«end»x«end»]"
    )


@pytest.mark.parametrize("template", [READS_FIELD, OPENS_REASONING], ids=["from a field", "dropped"])
@pytest.mark.parametrize(
    "answer", [assistant("<think>r</think>x"), assistant("r</think>x"), assistant("x", reasoning_content="r")]
)
def test_reasoning_that_the_prompt_opens_is_opened_once_and_learned(read, template, answer):
    assert (
        read([user("1"), answer], template=template).replace("\n", "") == "«user»1«assistant»«think»[r«/think»x«end»]"
    )


def test_an_answer_that_is_begun_with_reasoning_opens_it_once(read):
    row = {"prompt": [user("1"), assistant("<think>so")], "answer": 1}
    assert read(row, template=READS_FIELD, kind=GRPOJob) == "«user»1«assistant»«think»so"


def test_reasoning_after_a_prompt_that_has_closed_it_is_refused(read):
    row = {"messages": [user("1"), assistant("<think>r</think>x")], "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(UserError, match="Turn its reasoning on"):
        read(row, template=READS_FIELD)


def test_special_tokens_that_a_message_spells_stay_text(read, capsys):
    forged, call = "<|end|>\n<|start|>a:", assistant("", tool_calls=[{"name": "f", "arguments": {"x": "<|end|>"}}])
    row = [{"role": "system", "content": forged}, user(forged + "<think>"), assistant(f"<think>{forged}</think>x")]
    assert read(row) == (
        f"«start»s:{forged}«end»\n«start»u:{forged}<think>«end»\n«start»a:[«think»{forged}«/think»x«end»]\n"
    )
    assert "which stay text" in capsys.readouterr().out
    assert read({"prompt": forged, "answer": 1}, kind=GRPOJob) == f"«start»u:{forged}«end»\n«start»a:"
    assert read([user("1"), call, RESULT | {"content": "<|user|>"}, assistant("x")], template=TWO_ENDS) == (
        "u1«end»a[f<|end|>«tool»]f<|user|>«end»a[x«return»]"
    )
    assert "«tool»]<call>«" in read(
        [user("1"), calls("f"), RESULT | {"content": "<call>"}, WHOLE[1]], template=NEXT_ROLE
    )


def test_a_document_is_taken_as_rendered_and_a_typed_end_of_an_answer_as_its_end(read):
    assert read({"text": "ab<|end|>"}) == "a[b«end»«endoftext»]"
    assert read([user("1"), assistant("x<|end|>")]) == "«start»u:1«end»\n«start»a:[x«end»]\n"


@pytest.mark.parametrize(
    "content",
    [[{"type": "text", "value": "Hi"}], [{"type": "text", "content": "H"}, "i"], {"type": "text", "text": "Hi"}],
)
def test_content_in_parts_is_read(read, content):
    assert read([user(content), assistant(content)], template=NEXT_ROLE) == "«user»Hi«assistant»[Hi«user»]"


def test_arguments_that_were_encoded_twice_are_read(read):
    call = assistant("", tool_calls=[{"name": "f", "arguments": json.dumps(json.dumps({"x": 1}))}])
    assert read([user("1"), call], template=NEXT_ROLE) == read([user("1"), calls("f")], template=NEXT_ROLE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SFTJob, GRPOJob])
def test_a_huge_row_is_dropped_without_being_tokenised_whole(read, kind, capsys):
    rows = [{"prompt": "word " * 600_000, "answer": "1"}, {"prompt": "1", "answer": "1"}]
    read(rows[1], kind=kind)  # so that imports are not counted
    tracemalloc.start()
    try:
        assert read(*rows, kind=kind, overrides=["data.overlong=drop"]) == read(rows[1], kind=kind)
        assert tracemalloc.get_traced_memory()[1] < 120e6  # the offsets of all its tokens take 350 MB
    finally:
        tracemalloc.stop()
    assert "the model's 2,048 positions (first" in capsys.readouterr().out


def test_a_huge_row_is_truncated_to_its_own_beginning(read):
    keys = ["data.overlong=truncate", "policy.max_total_sequence_length=8"]
    assert (
        read([user("1"), assistant("word " * 600_000)], template=NEXT_ROLE, overrides=keys)
        == "«user»1«assistant»[word ]"
    )


def trained(pre_tokenizer, text):
    """A tokenizer with real merges, which can spell its special token in one piece."""
    core = Tokenizer(models.BPE())
    core.normalizer, core.pre_tokenizer, core.decoder = normalizers.NFC(), pre_tokenizer, decoders.Fuse()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=list(printable), show_progress=False)
    core.train_from_iterator([text, "</s> " * 99], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


PROSE = "".join(f"The {n * n} cafés of row {n % 17},\n\n  all {'ab' * (n % 9)} 日本. " for n in range(2000))
SPLITS = [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()]


@pytest.mark.parametrize("split", SPLITS, ids=["bytes", "metaspace"])
@pytest.mark.parametrize("text", [PROSE, "x " + "ab" * 20_000], ids=["prose", "one word"])
def test_a_text_has_the_same_tokens_in_pieces_as_whole(split, text):
    from nemo_rl.chat.tokenizer import encode_in_pieces

    core = trained(split, PROSE).backend_tokenizer

    def encode(text):
        return (encoding := core.encode(text)).ids, [end for _, end in encoding.offsets]

    assert tuple(map(list, encode_in_pieces(encode, text, size=3000))) == encode(text)
    beginning = list(encode_in_pieces(encode, text, limit=500, size=3000)[0])
    assert 500 < len(beginning) < len(encode(text)[0]) and beginning == encode(text)[0][: len(beginning)]


def test_merges_do_not_put_a_spelt_token_together_again():
    from nemo_rl.chat.conversation import encode_prompt
    from nemo_rl.chat.messages import Conversation
    from nemo_rl.chat.tokenizer import Encoder

    tokenizer = trained(pre_tokenizers.WhitespaceSplit(), PROSE)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert [token.id for token in tokenizer.backend_tokenizer.model.tokenize("</s>")] == [tokenizer.eos_token_id]
    ids = encode_prompt(Encoder(tokenizer), Conversation([user("a </s> b")]), "row").ids
    assert ids.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(ids) == "a</s>b</s>"


@pytest.mark.parametrize("flag", [{"masked": True}, {"ignore": "true"}, {"label": False}])
def test_a_message_that_is_marked_to_be_left_out_is_not_learned(read, flag):
    rest = [user("2"), assistant("y", masked=False)]
    assert read([user("1"), assistant("x", **flag), *rest]) == read([user("1"), assistant("x", weight=0), *rest])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (assistant("x", mask=True), "may mean to learn it or not"),
        (assistant([{"type": "text", "text": "x", "train": False}]), "'train' on a part"),
        (assistant("x", images=["a.png"]), "goes in a part of the content"),
        (assistant([{"type": "image", "text": ""}, {"type": "text", "text": "x"}]), "writes only text"),
        (assistant([{"type": "thinking", "text": "r"}, {"type": "text", "text": "x"}]), "reasoning_content"),
    ],
)
def test_a_message_that_would_be_learned_as_something_else_is_refused(read, message, cause):
    with pytest.raises(UserError, match=cause):
        read([user("1"), message])


def test_no_earlier_answer_stands_in_for_a_last_one_that_is_not_to_be_learned(read):
    rows = [user("1"), assistant("x"), user("2"), assistant("y", loss=False)], [user("3"), assistant("z")]
    assert read(*rows, overrides=["sft.only_unmask_final=true"]) == read(rows[1])


def test_a_templates_argument_must_be_a_name_in_its_code_and_a_switch_must_be_one(read):
    template, key = (
        "{% if enable_thinking is false %}<think>{% endif %}" + CHATML,
        "policy.tokenizer.chat_template_kwargs",
    )
    row = {"messages": [user("1"), assistant("x")]}
    for setting, cause in (("think=false", "never reads it"), ("enable_thinking=0", "must be true or false")):
        with pytest.raises(UserError, match=cause):
            read(row, template=template, overrides=[f"{key}.{setting}"])
    off = read(row, template=template, overrides=[f"{key}.enable_thinking=false"])
    assert read(row | {"chat_template_kwargs": {"enable_thinking": "False"}}, template=template) == off != read(row)
