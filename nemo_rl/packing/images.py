"""Planning the vision tower's part of a pass: which rank encodes which image, and which ranks need its features.

Each distinct image is encoded by one rank, before the first microbatch. Ranks wait for each other after that phase, so
it is balanced by itself, by the tower's cost, and whichever ranks the images' sequences have gone to.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nemo_rl.base.image import ImageInput


@dataclass(frozen=True)
class ImageWork:
    """One rank's part in encoding the images of a pass."""

    encodes: list[ImageInput]
    sends: list[list[ImageInput]]  # for each other rank: the images whose features it needs from this rank
    receives: list[list[ImageInput]]  # for each other rank: the images whose features this rank needs from it
    has_transfers: bool  # whether any rank sends anything; if so, all take part


def plan_images(
    needed: Sequence[Collection[ImageInput]], cached_on: Mapping[str, int], already_encoded: Collection[str] = ()
) -> list[ImageWork]:
    """Give each image to one rank, and return the work of each rank.

    Args:
        needed: For each rank, the images of its microbatches.
        cached_on: By digest, the rank that has kept an image's features from an earlier pass. It gets the image again.
        already_encoded: The digests of images whose features come with the pass, and so cost nothing.
    """
    ranks = range(len(needed))
    users: dict[ImageInput, list[int]] = {}
    for rank, images in enumerate(needed):
        for image in dict.fromkeys(images):
            users.setdefault(image, []).append(rank)

    loads = [0] * len(ranks)  # in patches
    owners = {}
    for image in sorted(users, key=lambda image: -image.patches):
        if image.digest in already_encoded:
            owners[image] = users[image][0]
        elif image.digest in cached_on:
            owners[image] = cached_on[image.digest]
        else:  # among ranks of equal load, one that needs the image saves a transfer
            owners[image] = min([*users[image], *ranks], key=loads.__getitem__)
            loads[owners[image]] += image.patches

    has_transfers = any(users[image] != [owner] for image, owner in owners.items())
    work = [ImageWork([], [[] for _ in ranks], [[] for _ in ranks], has_transfers) for _ in ranks]
    for image, owner in owners.items():
        work[owner].encodes.append(image)
        for user in users[image]:
            if user != owner:
                work[owner].sends[user].append(image)
                work[user].receives[owner].append(image)
    return work
