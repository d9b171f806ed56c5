"""Processors that give two data sets with images the prompts and answers that they have in NeMo RL.

Configs that `nemo-rl import` has written name them.
"""

from typing import Any

from nemo_rl.chat.images import IMAGE_TAG


def geometry3k(row: dict[str, Any]) -> dict[str, Any]:
    """Put the row's first image before the whole prompt, wherever the problem marks its place."""
    return {"problem": row["problem"].replace(IMAGE_TAG, ""), "image": row["images"][0], "answer": row["answer"]}


def clevr(row: dict[str, Any]) -> dict[str, Any]:
    """Take the solution out of its tags, for SFT."""
    solution = str(row["solution"]).strip().removeprefix("<answer>").removesuffix("</answer>").strip()
    return {"problem": row["problem"], "image": row["image"], "solution": solution}
