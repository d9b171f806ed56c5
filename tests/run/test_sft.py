"""Whole SFT jobs against plain training."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch

from nemo_rl.cli import main
from tests.support import jobs, local, oracle, tiny
from tests.support.combinations import each_once
from tests.support.data import write
from tests.support.ranks import master_weights
from tests.support.training import TOLERANCE

PAIRS = [("what is 1 + 2?", "3"), ("what is 1 + 30?", "it is 31."), ("q", "a long answer, to weigh more"), ("x", "y")]
TEXTS = ["one two", "three", "four five six seven eight", "9", "ten eleven"]
WINDOW, RATE = 14, 0.05
MODES = {
    "packed": ["policy.sequence_packing.train_mb_tokens=40"],
    "dynamic": ["policy.sequence_packing.enabled=false", "policy.dynamic_batching.train_mb_tokens=60"],
    "padded": ["policy.sequence_packing.enabled=false", "policy.dynamic_batching.enabled=false"],
}


def encode(text):
    return tiny.tokenizer().encode(text)


def answers():
    pairs = [(encode(f"<s>u:{question}</s>a:"), encode(f"{answer}</s>")) for question, answer in PAIRS]
    return [p + a for p, a in pairs], [[0] * len(p) + [1] * len(a) for p, a in pairs]


def windows(masking):
    stream = [(number, token) for number, text in enumerate(TEXTS) for token in encode(text + "</s>")]
    pieces = {}
    for position, (number, token) in enumerate(stream):
        pieces.setdefault((position // WINDOW, number if masking else 0), []).append(token)
    return list(pieces.values()), [[1] * len(piece) for piece in pieces.values()]


DATA = {
    "answers": ([{"question": q, "answer": a} for q, a in PAIRS], 40, True, answers),
    "documents": ([{"text": text} for text in TEXTS], WINDOW, True, lambda: windows(True)),
    "documents that see each other": ([{"text": text} for text in TEXTS], WINDOW, False, lambda: windows(False)),
}


@pytest.mark.parametrize(
    ("ranks", "data", "mode", "lora"),
    [
        *each_once(["two_ranks", "one_rank"], ["answers"], MODES, [False, True, True]),
        *each_once(["one_rank", "two_ranks"], DATA, ["packed"], [True, False, False]),
    ],
    indirect=["ranks"],
)
def test_loss_and_gradient_norm_match_plain_training(ranks, model_folder, tmp_path, data, mode, lora):
    """Each step takes all four examples. Several are taken, because an adapter begins with no effect."""
    rows, max_length, masking, expected = DATA[data]
    path = write(tmp_path / "a.jsonl", rows)
    overrides = [
        *(f"policy.model_name={model_folder()}", f"logger.log_dir={tmp_path / 'run'}", *MODES[mode]),
        *(
            f"data.train.data_path={path}",
            f"data.validation.data_path={path}",
            "data.allow_validation_overlap=true",
            f"data.inter_document_masking={masking}",
        ),
        *(f"policy.max_total_sequence_length={max_length}", "policy.train_global_batch_size=4"),
        *("policy.optimizer.name=SGD", f"policy.optimizer.kwargs.lr={RATE}", "policy.max_grad_norm=null"),
        *(f"policy.lora={{enabled:{lora},dim:4,alpha:8}}", "checkpointing.enabled=false"),
    ]
    model = oracle.load(model_folder())
    if lora:  # after one step from B = 0, A is still what it started as
        once = local.run("sft", [*overrides, "sft.max_num_steps=1", f"logger.log_dir={tmp_path / 'once'}"])
        downs = {n.partition(".lora_A")[0]: w for n, w in once.apply(master_weights)[0].items() if ".lora_A" in n}
        assert len(downs) == 14
        oracle.add_lora(
            model, {n: (w, torch.zeros(model.get_submodule(n).out_features, 4)) for n, w in downs.items()}, 2
        )
    local.run("sft", [*overrides, "sft.max_num_steps=3"], ranks)

    start, *steps = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    sequences, masks = expected()
    assert start["validation/val_loss"] == pytest.approx(steps[0]["train/loss"], rel=TOLERANCE)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    assert len(steps) == 3
    for row in steps:
        loss = oracle.sft_loss(model, sequences, masks)
        norm = math.hypot(*(gradient.norm().item() for gradient in oracle.gradients(model, loss).values()))
        assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx((loss.item(), norm), rel=TOLERANCE)
        assert row["train/global_valid_toks"] == sum(sum(mask[1:]) for mask in masks)
        optimizer.step()


def test_pack_needs_no_weights_and_counts_what_training_computes(model_folder, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", DATA["answers"][0])
    overrides = [f"data.train.data_path={path}", "policy.train_global_batch_size=3"]
    (tmp_path / "model").mkdir()
    for file in Path(model_folder()).glob("*.j*"):
        shutil.copy(file, tmp_path / "model")
    assert main(["pack", f"policy.model_name={tmp_path / 'model'}", *overrides]) == 0
    output = capsys.readouterr().out
    assert "<s>u:what is 1 + 2?</s>a:⟦3</s>⟧" in output
    lengths = sorted(map(len, answers()[0]))
    assert f"least {lengths[0]}, median {lengths[1]}, 90% {lengths[3]}" in output

    settings = {"padded": MODES["padded"], "dynamic": MODES["dynamic"][:1], "packed, shared prefixes": []}
    settings["packed"] = ["policy.sequence_packing.share_prefixes=false"]
    for number, (name, mode) in enumerate(settings.items()):
        folder = tmp_path / str(number)
        local.run("sft", [f"policy.model_name={model_folder()}", f"logger.log_dir={folder}", *overrides, *mode])
        tokens = sum(row["packing/computed_tokens"] for row in jobs.read_lines(folder / "metrics.jsonl"))
        assert re.search(rf"^{name} +{tokens} ", output, re.MULTILINE)
