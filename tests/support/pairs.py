"""Preference pairs and their losses in plain transformers, one sequence at a time. It imports nothing from nemo_rl."""

import torch
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.support import oracle, tiny


def rows(count):
    """Some prompts are too short to share, and the third row's answers begin alike."""
    made = []
    for n in range(count):
        chosen, rejected = tiny.tokens(3 + 2 * n % 7, 100 + n), tiny.tokens(9 - n % 5, 200 + n)
        rejected = chosen[:2] + rejected if n == 2 else rejected
        made.append({"prompt_ids": tiny.tokens(2 + 3 * n % 11, n), "chosen_ids": chosen, "rejected_ids": rejected})
    return made


def answer_logprobs(model, row):
    prompt, answers = row["prompt_ids"], (row["chosen_ids"], row["rejected_ids"])
    return [oracle.logprobs(model, prompt + answer, [0] * len(prompt) + [1] * len(answer)) for answer in answers]


def dpo(model, reference, pairs, beta=0.05, ipo=False, average=False, weight=1.0, sft=0.0, sft_average=False):
    """Equation 7 of the DPO paper, or 17 of the IPO paper, as the metrics of a step."""
    figures = []
    for row in pairs:
        now, before = answer_logprobs(model, row), answer_logprobs(reference, row)
        good, bad = (
            (a - b.detach()).mean() if average else (a - b.detach()).sum() for a, b in zip(now, before, strict=True)
        )
        preference = (good - bad - 1 / (2 * beta)) ** 2 if ipo else -logsigmoid(beta * (good - bad))
        likelihood = -now[0].mean() if sft_average else -now[0].sum()
        figures.append(torch.stack([weight * preference + sft * likelihood, preference, likelihood, good, bad]))
    names = "loss", "preference_loss", "sft_loss", "rewards_chosen_mean", "rewards_rejected_mean"
    return dict(zip(names, torch.stack(figures).mean(0), strict=True))


def save_classifier(folder, architecture, **settings):
    torch.manual_seed(1)
    config = AutoConfig.for_model(architecture, **tiny.BASE | tiny.ARCHITECTURES[architecture] | settings, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def load_classifier(folder):
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def bradley_terry(classifier, pairs):
    good, bad = (
        torch.cat(
            [classifier(torch.tensor([row["prompt_ids"] + row[side]]), use_cache=False).logits[0] for row in pairs]
        )
        for side in ("chosen_ids", "rejected_ids")
    )
    means = {"rewards_chosen_mean": good.mean(), "rewards_rejected_mean": bad.mean()}
    return {"loss": -logsigmoid(good - bad).mean(), "accuracy": (good > bad).float().mean(), **means}


def train(model, metrics_of, steps, rate):
    """Plain SGD. Returns each step's metrics, with its gradient norm."""
    optimizer, logged = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=rate), []
    for pairs in steps:
        optimizer.zero_grad()
        (metrics := metrics_of(pairs))["loss"].backward()
        metrics["grad_norm"] = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        logged.append({name: value.item() for name, value in metrics.items()})
        optimizer.step()
    return logged
