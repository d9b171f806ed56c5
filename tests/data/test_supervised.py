import json

import pytest
import torch

from nemo_rl.data.examples import to_batch
from nemo_rl.errors import UserError
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import FlopsModel, Packed, plan
from tests.support.data import load, shown, tokenizer, write

USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "x"}
PLAIN = "<s>u:q</s>a:[x</s>]"


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **settings: load(write(tmp_path / "a.jsonl", rows), **settings)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [USER, REPLY], "prompt": "q", "id": 1}, PLAIN),
        ({"messages": json.dumps([USER, REPLY])}, PLAIN),
        ({"messages": [USER | {"content": [{"type": "text", "text": "q"}]}, REPLY]}, PLAIN),
        ({"messages": [USER], "completion": "x"}, PLAIN),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}]}, PLAIN),
        ({"prompt": "q", "completion": "x"}, PLAIN),
        ({"prompt": [USER], "completion": [REPLY]}, PLAIN),
        ({"prompt": [USER, REPLY, USER], "completion": "y"}, "<s>u:q</s>a:x</s>u:q</s>a:[y</s>]"),
        ({"input": "q", "output": "x"}, PLAIN),
        ({"question": "q", "answer": "x", "messages": None}, PLAIN),
        ({"problem": "q", "answer": "short", "solution": "x"}, PLAIN),
        ({"question": "q", "answer": '[{"a": 1}]'}, '<s>u:q</s>a:[[{"a": 1}]</s>]'),
        ({"instruction": "q", "input": "", "output": "x", "text": "### q\n### x"}, PLAIN),
        ({"instruction": "q", "input": "i", "output": "x", "system": "s"}, "<s>s:s</s>u:q\n\ni</s>a:[x</s>]"),
        ({"question": "q", "context": "c", "instruction": "i", "answer": "x"}, "<s>u:i\n\nq\n\nc</s>a:[x</s>]"),
        ({"query": "q", "history": [["h", "y"]], "response": "x"}, "<s>u:h</s>a:[y</s>]u:q</s>a:[x</s>]"),
        ({"input_ids": [14, 15, 16], "completion_mask": [0, 1, 1], "assistant_masks": [1, 0, 1]}, "ab[c]"),
        ({"input_ids": [14, 15, 16, 17], "seq_lengths": [2, 2]}, "a[b]|c[d]"),
        ({"input_ids": [14, 15, 16, 17], "position_ids": [0, 1, 0, 1]}, "a[b]|c[d]"),
        ({"text": "abc", "url": "u"}, "a[bc</s>]"),
        ({"input_ids": [14, 15, 16], "loss_mask": [1, 0, 1]}, "ab[c]"),
        ({"input_ids": [14, 15, 16, 1], "labels": [-100, 15, 16, -100], "attention_mask": [1, 1, 1, 0]}, "a[bc]"),
        ({"input_ids": [14, 15, 16]}, "a[bc]"),
    ],
)
def test_each_shape_is_recognised_without_keys(read, row, expected):
    assert shown(read(row)) == [expected]


def test_keys_name_a_pair_a_conversation_or_a_document(read):
    row = {"x": "q", "y": "x", "chat": [USER, REPLY]}
    assert shown(read(row, keys={"input_key": "x", "output_key": "y"})) == [PLAIN]
    assert shown(read(row, keys={"input_key": "chat"})) == [PLAIN]
    assert shown(read(row, keys={"input_key": "x"})) == ["q[</s>]"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "q", "answer": "x"}, "set data.train.input_key"),
        ({"prompt": "q", "chosen": "x", "rejected": "y"}, "preference pair"),
        ({"prompt": "q", "note": "x"}, "no reply to learn"),
        ({"prompt": "q", "completion": str([REPLY])}, "as Python prints them"),
        ({"prompt": "", "completion": "x"}, "prompt in 'prompt' is empty"),
        ({"messages": "[{'role': 'user'}]"}, "must be a list .* in JSON"),
        ({"messages": [USER, {"role": "asistant", "content": "x"}]}, "message 2 .* unknown role 'asistant'"),
        ({"messages": [USER, {"role": "assistant", "text": "x"}]}, "has no content"),
        ({"messages": [USER | {"content": [{"type": "audio"}]}, REPLY]}, "neither text nor"),
        ({"messages": [USER] * 10_001}, "more than 10,000 messages"),
        ({"input_ids": [14, 15], "labels": [15, -100]}, "not shifted"),
        ({"input_ids": [14, 15], "loss_mask": [0, 2]}, "only 0 and 1"),
        ({"input_ids": [14, 1.5]}, "whole numbers"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(read, row, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        read(row)


def test_over_long_rows_are_dropped_truncated_or_refused_and_counted(read):
    rows = {"prompt": "q" * 40, "completion": "x"}, {"prompt": "q", "completion": "x" * 40}, {"messages": [USER, REPLY]}

    def outcome(policy):
        prepared = read(*rows, max_length=16, overlong=policy)
        return shown(prepared), [line.split(",")[0] for line in prepared.summaries["data.train"].describe()]

    kept, notes = outcome("drop")
    assert (kept, notes[0]) == ([PLAIN], "2 dropped")
    kept, notes = outcome("truncate")
    assert (kept, notes[0]) == (["<s>u:q</s>a:[xxxxxxxxx]", PLAIN], "1 dropped")
    assert notes[2].startswith("1 truncated")
    with pytest.raises(UserError, match=r"2 of 3 rows are longer.*line 1"):
        outcome("error")


def test_a_file_with_no_targets_is_a_clear_error(read):
    with pytest.raises(UserError, match=r"no usable rows: 3 dropped, with no answer"):
        read({"messages": [USER]}, {"prompt": "q", "completion": " "}, {"input_ids": [5, 6], "loss_mask": [1, 0]})


def test_a_template_that_never_ends_an_answer_is_pointed_out(read):
    no_end_token = tokenizer("{% for m in messages %}{{ m.content }};{% endfor %}")
    assert (
        "not taught to stop"
        in read({"messages": [USER, REPLY]}, tokenizer=no_end_token).summaries["data.train"].describe()[1]
    )


def test_an_empty_last_answer_is_not_replaced_by_an_earlier_one(read):
    with pytest.raises(UserError, match="no answer"):
        read({"messages": [USER, REPLY, USER, REPLY | {"content": ""}]}, last_only=True)


DOCUMENTS = [{"text": text} for text in ("ab", "cd", "", "efghijk", "l")]


def test_documents_are_cut_into_full_windows_that_restart_at_each(read):
    # The first window ends exactly on a boundary.
    assert shown(read(*DOCUMENTS, max_length=6)) == ["a[b</s>]|c[d</s>]", "e[fghij]", "k[</s>]|l[</s>]"]
    assert shown(read(*DOCUMENTS, max_length=6, inter_document_masking=False)) == [
        "a[b</s>cd</s>]", "e[fghij]", "k[</s>l</s>]",
    ]  # fmt: skip
    assert shown(read(*DOCUMENTS, max_length=6, join_documents=False, overlong="drop")) == [
        "a[b</s>]",
        "c[d</s>]",
        "l[</s>]",
    ]
    assert shown(read({"text": "a"}, {"text": "<s>b</s>"}, tokenizer=tokenizer(adds_bos=True))) == [
        "<s>[a</s>]|<s>[b</s>]"
    ]


@pytest.mark.parametrize("size", range(2, 18))
def test_no_window_makes_an_empty_segment_and_offsets_cover_the_padding(read, size):
    windows = read(*DOCUMENTS, max_length=size).train
    assert all(len(window) == size for window in windows[:-1])
    for window in windows:
        batch = to_batch([window])
        (microbatch,) = plan(batch, Packed(32, alignment=8), FlopsModel()).microbatches
        layout = lay_out(batch.select(microbatch.sequences), microbatch)
        offsets = layout.segments.query_offsets
        assert (offsets.diff() > 0).all() and offsets[-1] == layout.tokens.numel()
        assert torch.equal(layout.positions[0, offsets[:-1]], torch.zeros(len(offsets) - 1, dtype=torch.long))
