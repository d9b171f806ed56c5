"""`Batch`, the one type that carries token sequences and their columns from a training loop to its loss."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, Literal, Protocol, Self, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nemo_rl.base.image import ImageInput, Images
from nemo_rl.base.upload import upload
from nemo_rl.errors import UserError, first_line

type Column = Tensor | ArrayLike
type Reduction = Literal["token_mean", "sequence_mean", "sequence_sum", "sum"]

LOSS_WEIGHT = "loss_weight"  # the per-target column by which workers multiply a loss before they add it up
EPISODE = "episode"  # the per-sequence column that marks sequences which belong together
EXPERTS = "experts"  # the per-token column with the experts that the engine chose, for router replay


class SampledTokens(Protocol):
    """What `Batch.from_completions` reads of a completion."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def logprobs(self) -> Sequence[float]: ...

    @property
    def experts(self) -> NDArray[np.int16] | None: ...


class Prompt(list[int]):
    """A list of token ids that also holds the images for its placeholder tokens. :meth:`Model.prompt` makes one.

    It goes wherever a list of ids does. `prompt + more_ids` keeps the images, while a slice or `list(prompt)` does not.
    """

    def __init__(self, ids: Iterable[int] = (), images: Images = ()) -> None:
        super().__init__(ids)
        self.images = images

    def __add__(self, other: Iterable[int]) -> "Prompt":  # type: ignore[override]
        return Prompt([*self, *other], self.images + images_in(other))

    def __radd__(self, other: Iterable[int]) -> "Prompt":
        return Prompt(other, images_in(other)) + self

    def __iadd__(self, other: Iterable[int]) -> "Prompt":  # type: ignore[override]
        return self + other

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.images == images_in(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> "Prompt":
        return Prompt(self, self.images)


def images_in(tokens: object) -> Images:
    """The images of a `Prompt`. Any other list of ids has none."""
    return tokens.images if isinstance(tokens, Prompt) else ()


@dataclass(frozen=True)
class Batch:
    """Token sequences of any lengths, stored end to end without padding, with the data that a loss needs.

    Make a batch with :meth:`from_sequences` or :meth:`from_completions`. Three terms recur in its methods:

    - A *target* is a token that the model predicts and that carries loss.
    - A *column* is a named tensor with one row for each target or for each sequence, such as the advantages.
    - An *episode* is a set of sequences that count as one sample, such as the two answers of a preference pair.
      Sequences with the same value in the per-sequence column `episode` form one episode. Without that column, each
      sequence is an episode.

    A batch is immutable. Its methods return new batches, and do not copy the tensors that you give them. `len(batch)`
    is the number of sequences.

    Attributes:
        tokens: The token ids of all sequences, with the shape [tokens].
        mask: True at each target, with the shape [tokens]. `batch.tokens[batch.mask]` gives the id of each target.
        per_target: The columns with one row for each target, by name.
        per_sequence: The columns with one row for each sequence, by name.
    """

    tokens: Tensor
    mask: Tensor
    offsets: Tensor  # [sequences + 1]: where each sequence starts in `tokens`
    per_target: Mapping[str, Tensor] = field(default_factory=dict)
    per_sequence: Mapping[str, Tensor] = field(default_factory=dict)
    per_token: Mapping[str, Tensor] = field(default_factory=dict)  # what the model is fed besides the token
    images: tuple[Images, ...] = ()  # those of each sequence; empty if no sequence has any

    @classmethod
    def from_sequences(cls, tokens: Sequence[Sequence[int]], masks: Sequence[Sequence[int]]) -> Self:
        """Make a batch from lists of token ids.

        Args:
            tokens: The token ids of each sequence. One that begins with images is a :class:`Prompt` plus further ids.
            masks: For each sequence, a list with 1 at each target and 0 elsewhere. Do not shift the masks. The first
                token of a sequence is never a target, whatever its mask says, because nothing predicts it.

        Raises:
            UserError: If an id is not an integer, a mask differs in length from its sequence, or a mask has values
                other than 0 and 1.
        """
        tokens = _rows(tokens, "tokens")
        id_rows = [token_ids(sequence, f"Sequence {index}") for index, sequence in enumerate(tokens)]
        mask_rows = [_mask(mask, index) for index, mask in enumerate(_rows(masks, "masks"))]
        if len(id_rows) != len(mask_rows):
            raise UserError(f"There are {len(id_rows)} sequences and {len(mask_rows)} masks. Give a mask for each.")
        for index, (ids, mask) in enumerate(zip(id_rows, mask_rows, strict=True)):
            if len(ids) != len(mask):
                raise UserError(
                    f"Sequence {index} has {len(ids)} tokens, but its mask has {len(mask)} values. Every sequence "
                    "needs a mask of its own length."
                )
        offsets = _offsets(torch.tensor([len(ids) for ids in id_rows], dtype=torch.long))
        all_ids = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *id_rows]))
        is_target = torch.from_numpy(np.concatenate([np.empty(0, bool), *mask_rows]))
        is_target[offsets[offsets < len(is_target)]] = False
        return cls(all_ids, is_target, offsets).with_images([images_in(sequence) for sequence in tokens])

    @classmethod
    def from_completions(cls, prompts: Sequence[Sequence[int]], groups: Sequence[Sequence[SampledTokens]]) -> Self:
        """Make a batch from sampled completions.

        Each completion gives one sequence: the prompt, followed by the sampled tokens as targets. The per-target column
        `generation_logprobs` holds the logprobs with which the tokens were sampled.

        Args:
            prompts: The prompts that were passed to :meth:`Model.sample`.
            groups: A list of completions for each prompt, as `sample` returned them. You may leave completions out.
        """
        if len(prompts) != len(groups):
            raise UserError(f"There are {len(prompts)} prompts and {len(groups)} lists of completions. Give one each.")
        sequences: list[list[int]] = []
        masks: list[list[int]] = []
        completions: list[SampledTokens] = []
        for prompt, group in zip(prompts, groups, strict=True):
            for completion in _rows(group, "A prompt's completions"):
                if not hasattr(completion, "logprobs"):
                    raise UserError(
                        f"from_completions takes what Model.sample returns, not {completion!r:.80}. For lists of ids, "
                        "use Batch.from_sequences."
                    )
                sequences.append(Prompt([*prompt, *completion.tokens], images_in(prompt)))
                masks.append([0] * len(prompt) + [1] * len(completion.tokens))
                completions.append(completion)
        logprobs = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
        batch = cls.from_sequences(sequences, masks).with_targets(generation_logprobs=logprobs)
        return batch.with_experts([completion.experts for completion in completions])

    def __len__(self) -> int:
        """The number of sequences."""
        return len(self.offsets) - 1

    @cached_property
    def target_offsets(self) -> Tensor:
        """[sequences + 1]: where each sequence starts in a per-target column."""
        return _offsets(torch.tensor([np.count_nonzero(mask) for mask in self._masks()], dtype=torch.long))

    @property
    def target_counts(self) -> Tensor:
        """The number of targets in each sequence, with the shape [sequences]."""
        return self.target_offsets.diff()

    @property
    def num_targets(self) -> int:
        """The total number of targets in the batch."""
        return int(self.target_offsets[-1])

    @cached_property
    def fed_lengths(self) -> Tensor:
        """[sequences]: how many tokens the model must read, namely all tokens before the last target."""
        return torch.tensor([_last_true_index(mask) for mask in self._masks()], dtype=torch.long)

    @cached_property
    def episodes(self) -> Tensor:
        """[sequences]: the number of each sequence's episode, counted from 0."""
        return self.per_sequence.get(EPISODE, torch.arange(len(self))).unique(return_inverse=True)[1]

    def with_targets(self, **columns: Column) -> Self:
        """Return the batch with more per-target columns.

        Args:
            **columns: By name, a tensor, an array or a list with one row for each target.
        """
        return replace(self, per_target={**self.per_target, **self._checked(columns, self.num_targets, "target")})

    def with_sequences(self, **columns: Column) -> Self:
        """Return the batch with more per-sequence columns.

        Args:
            **columns: By name, a tensor, an array or a list with one row for each sequence.
        """
        tensors = self._checked(columns, len(self), "sequence")
        if EPISODE in tensors and tensors[EPISODE].ndim != 1:
            raise UserError(f"The column {EPISODE} takes one number for each sequence.")
        return replace(self, per_sequence={**self.per_sequence, **tensors})

    def with_tokens(self, **columns: Column) -> Self:
        """Add columns that have one row for each token, and that the model reads."""
        return replace(self, per_token={**self.per_token, **self._checked(columns, len(self.tokens), "token")})

    def with_experts(self, choices: Sequence[NDArray[np.int16] | None]) -> Self:
        """Add the experts that an engine chose, if it recorded any.

        Each sequence's choices are [tokens - 1, layers, experts per token], because its last token was never fed.
        """
        recorded = [chosen for chosen in choices if chosen is not None]
        if not recorded:
            return self
        not_fed = np.full_like(recorded[0][:1], -1)
        rows = []
        for chosen in choices:
            rows += [not_fed] if chosen is None else [chosen, not_fed]
        return self.with_tokens(**{EXPERTS: np.sort(np.concatenate(rows))})  # sorted, so that equal choices look equal

    def with_images(self, images: Sequence[Images]) -> Self:
        """Give each sequence the images that its placeholder tokens stand for. Raises unless the two fit together."""
        if not any(images):
            return replace(self, images=())
        batch = replace(self, images=tuple(images))
        placeholder_id = batch.distinct_images[0].placeholder_id
        is_placeholder = self.tokens == placeholder_id
        counts = _offsets(is_placeholder.long())[self.offsets].diff().tolist()
        for index, (count, own_images) in enumerate(zip(counts, images, strict=True)):
            expected = sum(image.placeholders for image in own_images)
            if count != expected:
                raise UserError(
                    f"Sequence {index} has the placeholder token {placeholder_id} {count} times, but its images take "
                    f"{expected}. Keep what Model.prompt returns whole, and append to it with +."
                )
        if (is_placeholder & self.mask).any():
            raise UserError("An image's placeholder tokens cannot be targets. Give them the mask 0.")
        return batch

    @cached_property
    def distinct_images(self) -> list[ImageInput]:
        """The images of all sequences, each once."""
        return list(dict.fromkeys(chain(*self.images)))

    @cached_property
    def feature_rows(self) -> Tensor:
        """[tokens]: each placeholder's row in the features of `distinct_images`, laid end to end. -1 for text."""
        rows = torch.full_like(self.tokens, -1)
        if self.images:
            distinct = self.distinct_images
            starts = dict(zip(distinct, accumulate([0, *(image.placeholders for image in distinct)]), strict=False))
            by_image = [starts[image] + torch.arange(image.placeholders) for image in chain(*self.images)]
            rows[self.tokens == distinct[0].placeholder_id] = torch.cat(by_image)
        return rows

    def spread(self, values: Column) -> Tensor:
        """Repeat each sequence's value for each of its targets. The shape [sequences] becomes [targets]."""
        values = self._checked({"given to spread": values}, len(self), "sequence").popitem()[1]
        return values[upload(self._sequence_of_target, values.device)]

    def on_last_targets(self, values: Column) -> Tensor:
        """Put each sequence's value on its last target, and 0 on the others. The shape [sequences] becomes [targets].

        This turns a reward for each sequence into the rewards that :func:`advantages.gae` takes.
        """
        is_last = self.spread(self.target_offsets[1:] - 1) == torch.arange(self.num_targets)
        spread = self.spread(values)
        return spread.where(upload(is_last, spread.device), 0)

    def sequence_sums(self, values: Tensor) -> Tensor:
        """Sum per-target values within each sequence. The shape [targets] becomes [sequences]."""
        values = self._checked({"to be summed": values}, self.num_targets, "target").popitem()[1]
        values = values.long() if values.dtype == torch.bool else values
        sums = values.new_zeros(len(self), *values.shape[1:])
        return sums.index_add(0, upload(self._sequence_of_target, values.device), values)

    def sequence_means(self, values: Tensor) -> Tensor:
        """Average per-target values within each sequence. The shape [targets] becomes [sequences].

        A sequence without targets gets 0.
        """
        sums = self.sequence_sums(values)
        return sums / upload(self.target_counts.clamp(min=1), sums.device)

    def episode_means(self, values: Tensor) -> Tensor:
        """Replace each per-target value with the mean over its episode. The shape stays [targets]."""
        values = self._checked({"to be averaged": values}, self.num_targets, "target").popitem()[1]
        values = values if values.is_floating_point() else values.float()
        episodes = upload(self.spread(self.episodes), values.device)
        return values.new_zeros(len(self)).scatter_reduce(0, episodes, values, "mean", include_self=False)[episodes]

    def loss_weights(self, reduction: Reduction) -> Tensor:
        """Return the weight of each target under a reduction. A batch's loss is the weighted sum over its targets.

        The reductions are:

        - `"token_mean"`: the mean over all targets.
        - `"sequence_mean"`: the mean within each episode, and then the mean over the episodes that have targets.
        - `"sequence_sum"`: the sum within each episode, and then the mean over the episodes that have targets.
        - `"sum"`: the sum over all targets.

        Args:
            reduction: The name of the reduction.
        """
        if reduction not in (known := get_args(Reduction.__value__)):
            raise UserError(f"There is no reduction {reduction!r:.80}. Choose from: {', '.join(known)}.")
        if reduction in ("sum", "token_mean"):
            return torch.ones(self.num_targets) / (1 if reduction == "sum" else self.num_targets)
        targets_by_episode = torch.zeros(len(self), dtype=torch.long).index_add(0, self.episodes, self.target_counts)
        within_episode = targets_by_episode if reduction == "sequence_mean" else torch.ones_like(targets_by_episode)
        divisors = (targets_by_episode > 0).sum() * within_episode
        return self.spread(1 / divisors.clamp(min=1)[self.episodes])

    def select(self, sequences: Sequence[int]) -> "Batch":
        """Return a batch with some of the sequences, together with their rows of each column.

        Args:
            sequences: The indices of the sequences to keep, in the order that you want, or one bool for each sequence.
        """
        mask = _flat_array(sequences)
        if mask is not None and mask.dtype == bool and len(mask) == len(self):
            sequences = np.flatnonzero(mask).tolist()
        rows = torch.from_numpy(token_ids(sequences, "The list of indices given to select"))
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise UserError(f"select takes indices from 0 to {len(self) - 1}, as the batch has {len(self)} sequences.")
        token_ranges = _slices(self.offsets, rows)
        target_ranges = _slices(self.target_offsets, rows)
        images = tuple(self.images[row] for row in rows.tolist()) if self.images else ()
        return Batch(
            tokens=_joined(self.tokens, token_ranges),
            mask=_joined(self.mask, token_ranges),
            offsets=_offsets(self.offsets[rows + 1] - self.offsets[rows]),
            per_target={name: _joined(column, target_ranges) for name, column in self.per_target.items()},
            per_sequence={name: column[rows] for name, column in self.per_sequence.items()},
            per_token={name: _joined(column, token_ranges) for name, column in self.per_token.items()},
            images=images if any(images) else (),
        )

    def minibatches(self, episodes: int | None) -> list["Batch"]:
        """Split the batch, in order, into smaller batches of whole episodes.

        Args:
            episodes: The number of episodes in each part. The last part may have fewer. None gives a single part.
        """
        if episodes is not None and (not isinstance(episodes, int) or episodes < 1):
            raise UserError(f"A minibatch has a whole number of episodes, 1 or more, not {episodes!r:.80}.")
        part_of_sequence = self.episodes // (episodes or max(1, len(self)))
        return [self.select((part_of_sequence == part).nonzero()[:, 0].tolist()) for part in part_of_sequence.unique()]

    def target_indices(self, sequences: Sequence[int]) -> Tensor:
        """Where the targets of these sequences stand in a per-target column."""
        rows = torch.tensor(sequences, dtype=torch.long)
        counts = self.target_counts[rows]
        shifts = (self.target_offsets[rows] - _offsets(counts)[:-1]).repeat_interleave(counts)
        return shifts + torch.arange(len(shifts))

    def columns_to(self, device: torch.device) -> Self:
        """Move the columns that a loss reads. Tokens, mask and the column `episode` stay on the host."""
        per_target = {name: upload(column, device) for name, column in self.per_target.items()}
        per_sequence = {
            name: column if name == EPISODE else upload(column, device) for name, column in self.per_sequence.items()
        }
        return replace(self, per_target=per_target, per_sequence=per_sequence)

    @cached_property
    def _sequence_of_target(self) -> Tensor:
        return torch.arange(len(self)).repeat_interleave(self.target_counts)

    def _masks(self) -> Iterator[NDArray[np.bool_]]:
        """The mask of each sequence. A cumulative sum over all tokens at once would take eight bytes per token."""
        mask = self.mask.numpy()
        return (mask[start:end] for start, end in pairwise(self.offsets.tolist()))

    def _checked(self, columns: Mapping[str, Column], expected_rows: int, unit: str) -> dict[str, Tensor]:
        """The columns as tensors. Raises unless each has `expected_rows`, one for each `unit`."""
        tensors = {}
        for name, column in columns.items():
            try:
                tensors[name] = tensor = column if isinstance(column, Tensor) else torch.as_tensor(column)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UserError(
                    f"The column {name} must be a tensor, or a flat list with a number for each {unit} "
                    f"({first_line(error)})."
                ) from error
            rows = len(tensor) if tensor.ndim else "no"
            if rows != expected_rows:
                hint = ""
                if unit == "target" and rows == len(self):
                    hint = " To repeat one value for each sequence over its targets, use batch.spread(values)."
                raise UserError(
                    f"The column {name} has {rows} rows, but needs {expected_rows}: one for each {unit}.{hint}"
                )
        return tensors


# A loss takes the targets' logprobs and their batch, and returns one value for each target.
type Loss = Callable[[Tensor, Batch], Tensor]


def with_weights(batch: Batch, reduction: Reduction | Column) -> Batch:
    """Add the column by which workers weigh a loss, from a reduction's name or from the weights themselves."""
    weights = batch.loss_weights(reduction) if isinstance(reduction, str) else reduction  # type: ignore[arg-type]
    return batch.with_targets(**{LOSS_WEIGHT: weights})


def token_ids(sequence: Any, what: str) -> NDArray[np.int64]:
    """A list, array or tensor of whole numbers as an array. `what` names it in the error for anything else."""
    array = _flat_array(sequence)
    if array is None or (len(array) and array.dtype.kind not in "iu"):
        raise UserError(f"{what} must be a list of whole numbers, but is {sequence!r:.80}.")
    return array.astype(np.int64)


def _mask(mask: Any, index: int) -> NDArray[np.bool_]:
    array = _flat_array(mask)
    if array is None or array.dtype.kind not in "biuf" or not np.array_equal(array, array.astype(bool)):
        raise UserError(
            f"The mask of sequence {index} must be a list of 0 and 1, but is {mask!r:.80}. To weigh targets, add a "
            "column with batch.with_targets and multiply the loss by it."
        )
    return array.astype(bool)


def _flat_array(values: Any) -> NDArray[Any] | None:
    try:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):  # such as lists of different lengths
        return None
    return array if array.ndim == 1 else None


def _rows(values: Any, what: str) -> list[Any]:
    try:
        return list(values)
    except TypeError:
        raise UserError(f"{what} must be a list, but is {values!r:.80}.") from None


def _last_true_index(mask: NDArray[np.bool_]) -> int:
    """Return the index of the last true value, or 0 if no value is true."""
    if len(mask) and mask[-1]:  # the usual case needs no search
        return len(mask) - 1
    return max(0, mask.tobytes().rfind(1))


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([torch.zeros(1, dtype=torch.long), lengths.cumsum(0)])


def _slices(offsets: Tensor, rows: Tensor) -> list[slice]:
    return list(map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist()))


def _joined(column: Tensor, ranges: list[slice]) -> Tensor:
    return torch.cat([column[:0], *(column[part] for part in ranges)])
