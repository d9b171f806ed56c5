"""Agents that reward each reply with its length. A row's `case` names one."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def post(base_url, api_key, text, earlier=(), retry=0, timeout=60, **fields):
    """The length of each choice."""
    body = json.dumps({"messages": [*earlier, {"role": "user", "content": text}], **fields}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "X-Stainless-Retry-Count": str(retry)}
    with urlopen(Request(f"{base_url}/chat/completions", body, headers), timeout=timeout) as response:
        return [len(choice["message"]["content"]) for choice in json.load(response)["choices"]]


def in_order(ask):
    return ask("1") + ask("2") + ask("3")


def retries_and_is_refused(ask):
    ask("1")
    with suppress(HTTPError):
        ask("2", max_tokens=-1)
    return ask("1", retry=1) + ask("2") + ask("3")


def asks_for_choices(ask):
    return ask("1", n=3)


def goes_past_the_limit(ask):
    rewards = in_order(ask)
    with suppress(HTTPError):
        ask("4")
    return [*rewards, 0]


def keeps_a_window(ask):
    ask("1")
    for number in "23":
        ask(number, [{"role": "user", "content": f"summary {number}"}, {"role": "assistant", "content": "before"}])


def miscounts(ask):
    return ask("1") * 2


def asks_at_once(ask):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(ask, "12")
    return second + first + ask("3")


def does_not_wait(ask):
    with suppress(TimeoutError):
        ask("1", timeout=0.2)
    return ask("2") + ask("3")


_CASES = in_order, retries_and_is_refused, asks_for_choices, goes_past_the_limit, keeps_a_window, miscounts
CASES = {case.__name__: case for case in (*_CASES, asks_at_once, does_not_wait)}


def agent(base_url, api_key, row):
    return CASES[row["case"]](partial(post, base_url, api_key))


def length_of_each_turn(model_turns):
    return [[len(turn["content"]) for turn in turns] for turns in model_turns]
