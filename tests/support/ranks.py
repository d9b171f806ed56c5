"""Policy ranks as plain processes over gloo. They outlive a test, because starting one is slow."""

import fcntl
import gc
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from nemo_rl.generation.weight_sync.buckets import BucketStream, StreamSpec
from nemo_rl.nn import lora
from nemo_rl.nn.process_group import RENDEZVOUS_FILE
from nemo_rl.policy.backends import build_worker
from nemo_rl.policy.dtensor.sharding import whole
from nemo_rl.policy.dtensor.worker import DTensorPolicyWorker
from nemo_rl.runtime.local import LocalGroup

DEADLINE = 180
multiprocessing.set_forkserver_preload(["tests.support.preload"])


class RankDied(AssertionError):
    """A negative exit code in the message is the number of a signal."""


class Ranks:
    """A call that fails ends all ranks. The next call starts new ones, and builds the last worker again."""

    def __init__(self, size, folder, cuda=False):
        self.size, self._folder, self._cuda = size, folder, cuda
        self._starts, self._processes, self._pipes = 0, [], []
        self._lock = threading.RLock()
        self._built = None  # the arguments of the last build that succeeded

    def build(self, config, with_reference=False, seed=0):
        self._built, messages = None, [("build", (config, with_reference, seed))] * self.size
        try:
            self._exchange(messages)
        except RankDied as death:  # perhaps long ago; and a fixture that fails here would fail all of its tests
            warnings.warn(f"Starting the ranks again. {death}", stacklevel=2)
            self._exchange(messages)
        self._built = config, with_reference, seed
        return self

    def call(self, method, *args):
        return self._exchange([(method, args)] * self.size)

    def scatter(self, method, shares, *args):
        return self._exchange([(method, (share, *args)) for share in shares])

    def call_aside(self, method, *args):
        return self.call(method, *args)

    def apply(self, function):
        return self._exchange([(function, ())] * self.size)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        self._starts += 1
        context = multiprocessing.get_context("spawn" if self._cuda else "forkserver")
        for rank in range(self.size):
            environment = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(self.size)}
            environment[RENDEZVOUS_FILE] = str(self._folder / str(self._starts))
            if not self._cuda:
                environment["CUDA_VISIBLE_DEVICES"] = ""
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs, environment), daemon=True))
            self._processes[-1].start()
            theirs.close()  # so that a death shows as the end of the pipe
            self._pipes.append(ours)
        if self._built:
            self._exchange([("build", self._built)] * self.size)

    def _signal(self, number):
        for process in self._processes:
            with suppress(ProcessLookupError):  # its pipe will tell
                if process.exitcode is None:
                    os.kill(process.pid, number)

    def _exchange(self, messages):
        with self._lock:
            return self._exchange_alone(messages)

    def _exchange_alone(self, messages):
        if not self._processes:
            self._start()
        self._signal(signal.SIGCONT)
        for pipe, message in zip(self._pipes, messages, strict=True):
            with suppress(ConnectionError):  # reading reports it
                pipe.send_bytes(pickle.dumps(message))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            pipe = next(iter(wait(waiting, DEADLINE)), None)
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes()) if pipe else ("It hangs.", None)
            except (EOFError, OSError):
                self._processes[self._pipes.index(pipe)].join(DEADLINE)
                failure = "Its pipe closed."
            if failure:
                self._fail(self._pipes.index(pipe or waiting[0]), failure)
        self._signal(signal.SIGSTOP)  # each of gloo's groups polls, and idle ranks would take most of a core
        return [results[pipe] for pipe in self._pipes]

    def _fail(self, rank, failure):
        if "gloo" in failure:  # a broken collective may be reported before the death that broke it
            wait([process.sentinel for process in self._processes], 5)
        codes = enumerate(process.exitcode for process in self._processes)
        deaths = "".join(f"Rank {dead} died with exit code {code}. " for dead, code in codes if code is not None)
        self.close()  # the others may be stuck in a collective
        raise (RankDied if deaths else AssertionError)(f"{deaths}Rank {rank}: {failure}")


class OneRank:
    """The same interface, in this process."""

    def build(self, config, with_reference=False, seed=0):
        return _Local(build_worker(config, with_reference, seed))


class _Local(LocalGroup):
    def apply(self, function):
        return [function(self.worker)]


def _leave_the_shell():
    """When the shell of a background job ends, the kernel hangs up the job's process group if any member is stopped.

    A rank in a session of its own is in no such group. Nor can it notice, while stopped, that pytest was killed, so
    the kernel is asked to kill it when its pipe from pytest closes.
    """
    os.setsid()
    if hasattr(fcntl, "F_SETSIG"):  # Linux
        lifeline = multiprocessing.parent_process().sentinel
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _serve(pipe, environment):
    _leave_the_shell()
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would copy the imported modules' pages
    worker = None
    while True:
        action, args = pickle.loads(pipe.recv_bytes())
        try:
            if action == "build":
                worker = result = None
                gc.collect()  # the last worker's process groups
                worker = build_worker(*args)
            else:
                result = action(worker) if callable(action) else getattr(worker, action)(*args)
            pipe.send_bytes(pickle.dumps((None, result)))
        except Exception:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))


def _from_megatron(worker, read):
    """Whole float32 tensors by name. `read` gives the values to take for a master shard or a frozen parameter."""
    optimizer = worker.optimizer

    def value(parameter):
        flat = torch.zeros(parameter.numel(), device=worker.device)
        if shard := optimizer.shards.get(parameter):
            flat[shard.span] = read(shard.master).detach()
        dist.all_reduce(flat, group=worker.model.data_group(parameter))
        return flat.view(parameter.shape)

    values = {p: value(p) if p.requires_grad else read(p) for p in worker.model.mappings}
    gather = worker.model.gatherer(lambda p: torch.zeros_like(p) if values[p] is None else values[p], torch.float32)
    originals = [mapping for p, mapping in worker.model.mappings.items() if not getattr(p, "shared", False)]
    names = sorted({piece.name for mapping in originals for piece in mapping.pieces})
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, {name: gather(name).cpu().clone() for name in names})
    found = {name: tensor for stage in stages for name, tensor in stage.items()}
    return {_as_under_peft(name, worker.source.adapted): found[name] for name in worker.source.shapes}


def _as_under_peft(name, adapted):
    layer, _, kind = name.rpartition(".")
    return f"{layer}.base_layer.{kind}" if layer in adapted else name


def _dtensor_parameters(worker):
    """With LoRA factors under the names that checkpoints give them."""
    parameters = worker.packed_model.model.named_parameters()
    return [(lora.base_name(name) if lora.is_factor(name) else name, parameter) for name, parameter in parameters]


def take_gradients(worker):
    if not isinstance(worker, DTensorPolicyWorker):
        worker.optimizer.reduce_gradients()
        gradients = _from_megatron(worker, lambda master: master.grad)
        worker.clear_gradients()
        return gradients
    parameters = _dtensor_parameters(worker)
    gradients = {name: torch.zeros(p.shape) if p.grad is None else whole(p.grad).cpu() for name, p in parameters}
    worker.clear_gradients()
    return gradients


def master_weights(worker):
    if not isinstance(worker, DTensorPolicyWorker):
        return _from_megatron(worker, lambda master: master)
    return {name: whole(p.detach()).cpu().clone() for name, p in _dtensor_parameters(worker)}


def streamed_weights(worker):
    return {name: tensor.cpu().clone() for name, tensor in BucketStream(worker, StreamSpec()).all_weights()}


def save(policy, folder):
    policy.start_save(folder)
    policy.finish_save(folder)


def local_sizes(worker):
    """Per parameter, the elements stored on this rank and the elements in all."""
    return [(p.to_local().untyped_storage().nbytes() // 4, p.numel()) for p in worker.packed_model.parameters()]


def is_tied(worker):
    model = worker.packed_model.model
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def allocated_bytes(worker):
    return torch.cuda.memory_allocated()


def resident_bytes(worker):
    """Of the weights, and of the optimizer's state."""
    if isinstance(worker, DTensorPolicyWorker):
        weights, states = worker.packed_model.parameters(), worker.optimizer.state.values()
    else:
        weights, states = worker.model.mappings, map(worker.optimizer.state, worker.optimizer.shards)
    kinds = weights, [tensor for state in states for tensor in state.values()]
    return [sum(getattr(t, "_local_tensor", t).untyped_storage().nbytes() for t in tensors) for tensors in kinds]
