"""Episodes with real processes and a real endpoint, in which the model says what the test tells it to."""

import json
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from nemo_rl import api
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.generation.protocol import PartialCompletion, Stops
from nemo_rl.generation.sampler import Sampler
from nemo_rl.rollouts.runner import GroupRequest, Runner, group_seeds
from nemo_rl.run.python_inputs import PythonInputs
from nemo_rl.run.task import Task
from nemo_rl.runtime.layout import plan_layout
from nemo_rl.runtime.local import LocalGroup
from nemo_rl.runtime.start import plan_cluster
from tests.support import tool_model


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def requests(problems, seed_key, size, sampling):
    seeds = group_seeds(seed_key, len(problems))
    return [GroupRequest(problem, seed, size, sampling) for problem, seed in zip(problems, seeds, strict=True)]


class ScriptedEngine:
    """Each turn is text or a list of tokens. None never ends, and an exception is raised."""

    def __init__(self, tokenizer, size):
        self.stops, self.size = Stops(frozenset({0}), [], tokenizer), size
        self.turns, self.prompts, self.running = [], [], {}
        self.keeps_prompts = True

    def generate(self, requests):
        self.running |= requests
        self.prompts += [request.prompt.tolist() for request in requests.values() if self.keeps_prompts]
        turns = {
            n: self.turns[min(request.index // self.size, len(self.turns) - 1)] for n, request in self.running.items()
        }
        return {n: self._say(self.running.pop(n), turn) for n, turn in turns.items() if turn is not None}

    def release(self, seeds):
        self.running = {number: request for number, request in self.running.items() if request.seed not in seeds}

    def _say(self, request, turn):
        if isinstance(turn, Exception):
            raise turn
        ids = self.stops.tokenizer.encode(turn) if isinstance(turn, str) else map(tool_model.VOCABULARY.index, turn)
        partial = PartialCompletion(request)
        return next(filter(None, (partial.add(token, -1.0, 0, self.stops) for token in [*ids, 0])))


class Player:
    def __init__(self, task, make_runner, engine, reports):
        self.task, self.runner, self.engine, self.reports = task, make_runner(), engine, reports
        self._make_runner = make_runner

    def restart(self):
        """Replace the runner and its event loop, as a run does when it has lost a worker."""
        self.runner.close()
        self.runner = self._make_runner()

    @property
    def environment(self):
        return self.task.environment_of(self.task.problems.train[0])

    def group(self, *turns, row=0):
        self.engine.turns, self.engine.prompts, self.reports[:] = turns, [], []
        problems = [self.task.problems.train[row]]
        (group,) = self.runner.collect(requests(problems, (0,), self.engine.size, self.task.sampling))
        assert not self.engine.running
        return group

    def __call__(self, *turns, row=0):
        return self.group(*turns, row=row).episodes[0]


@contextmanager
def player(folder, config=(), rows=({"prompt": "hi", "answer": "3"},), size=1, make_engine=ScriptedEngine, **code):
    """`code` is as for `nemo_rl.train`. Without `rows`, the config names the data."""
    config = {"policy.model_name": folder, "policy.generation.backend": "transformers", **dict(config)}
    data = {} if rows is None else {"data.train": ("data", list(rows))}
    job, given = api.compose_job(GRPOJob, config, data, code)
    model, reports = ModelInfo.open(job.policy), []
    engine = make_engine(model.tokenizer, size)
    layout = plan_cluster(job.cluster) if job.env.on_other_nodes else plan_layout(job.cluster, [0])

    def report(failure, sample):
        reports.append(failure)

    with (
        closing(Task(job, model, layout, PythonInputs(**given))) as task,
        closing(Sampler(LocalGroup(engine))) as sampler,
    ):
        play = Player(task, partial(Runner, task, lambda: sampler, report), engine, reports)
        try:
            yield play
        finally:
            play.runner.close()


def shown(branch):
    """Added tokens in guillemets, so that they differ from their characters; and sampled ones in brackets."""
    names = list(map(partial(_name, [*tool_model.VOCABULARY, tool_model.IMAGE]), branch.tokens))
    edges = np.diff(branch.sampled, prepend=False, append=False)
    marks = [
        "" if not edge else "[" if inside else "]" for edge, inside in zip(edges, [*branch.sampled, 0], strict=True)
    ]
    return "".join(mark + name for mark, name in zip(marks, [*names, ""], strict=True))


def _name(vocabulary, token):
    return f"«{name.strip('<|>')}»" if len(name := vocabulary[token]) > 1 else name
