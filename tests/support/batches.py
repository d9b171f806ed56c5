"""Seeded random batches for property tests."""

import random
from itertools import pairwise

from nemo_rl.batch import Batch


def random_batch(seed, longest=40):
    """Sequences that branch off each other at random, under random masks."""
    rng = random.Random(seed)
    sequences = []
    for _ in range(rng.randint(1, 40)):
        stem = rng.choice(sequences) if sequences and rng.random() < 0.8 else []
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        sequences.append((stem + rng.choices(range(1, 4), k=rng.randint(0, 14)))[:longest])
    masks = [[rng.random() < 0.6 for _ in sequence] for sequence in sequences]
    return Batch.from_sequences(sequences, masks)


def supervised(sequences):
    return Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])


def strangers(*fed_lengths):
    return supervised([[index] * (length + 1) for index, length in enumerate(fed_lengths)])


def groups(count, size, prompt, completion, system=0):
    """Prompts of `prompt` tokens after a common `system`, each with `size` completions."""
    sequences = [
        [0] * system + [1 + group] * prompt + [1000 + member] * completion
        for member in range(size)
        for group in range(count)
    ]
    return Batch.from_sequences(sequences, [[False] * (system + prompt) + [True] * completion] * len(sequences))


def sequence_rows(segments):
    """The rows that each segment attends to, read from the tensors that a kernel gets."""
    offsets = segments.key_offsets.tolist()
    rows = list(range(offsets[-1])) if segments.key_rows is None else segments.key_rows.tolist()
    return [rows[start:end] for start, end in pairwise(offsets)]
