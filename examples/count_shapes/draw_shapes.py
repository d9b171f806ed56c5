"""Draw the images of the counting task, and write them with their rows. From the top of the clone:

uv run examples/count_shapes/draw_shapes.py

Each image has from one to nine circles, squares and triangles, of random colours and sizes, that do not touch.
"""

import argparse
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many shapes are in the image? Answer with a number."
COUNTS = range(1, 10)
SIDE = 256  # in pixels
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def draw(count: int, generator: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    canvas = ImageDraw.Draw(image)
    placed: list[tuple[int, int, int]] = []  # the centre and radius of each shape
    while len(placed) < count:
        radius = generator.randint(12, 22)
        x, y = (generator.randint(radius + 2, SIDE - radius - 2) for _ in range(2))
        if any(math.dist((x, y), centre) < radius + other_radius + 6 for *centre, other_radius in placed):
            continue
        placed.append((x, y, radius))
        corners = generator.choice((3, 4, 64))
        canvas.regular_polygon((x, y, radius), corners, fill=generator.choice(COLOURS))
    return image


def write_split(folder: Path, split: str, size: int, seed: int) -> None:
    """Write `size` images, with each count equally often, and a file of rows whose paths are relative to it."""
    generator = random.Random(f"{split} {seed}")
    (folder / split).mkdir(parents=True, exist_ok=True)
    with open(folder / f"{split}.jsonl", "w") as rows:
        for index in range(size):
            count = COUNTS[index % len(COUNTS)]
            path = f"{split}/{index}.png"
            draw(count, generator).save(folder / path)
            print(json.dumps({"image": path, "prompt": QUESTION, "answer": count}), file=rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("results/count_shapes"))
    parser.add_argument("--seed", type=int, default=0, help="another seed draws other images")
    arguments = parser.parse_args()
    write_split(arguments.folder, "train", 270, arguments.seed)
    write_split(arguments.folder, "validation", 180, arguments.seed)
    print(f"Wrote train.jsonl and validation.jsonl, with their images, in {arguments.folder}.")
