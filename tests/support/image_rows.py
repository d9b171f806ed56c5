"""What a command makes of rows with images, and what the model's own processor makes of the same conversation."""

import base64

from transformers import AutoProcessor

from tests.support import vision
from tests.support.inputs import Inputs


class ImageInputs(Inputs):
    """`Inputs` for an image-text model. Its folder has the images `0.png` to `3.png`, which are `vision.picture`s."""

    def __init__(self, model, folder):
        super().__init__(model, folder)
        for seed in range(4):
            (folder / f"{seed}.png").write_bytes(vision.png(seed))

    def overrides(self, rows, *more):
        return super().overrides(rows, f"data.cache_dir={self.folder / 'cache'}", *more)

    def rows(self, command, rows, *overrides, **settings):
        return list(self.prepared(command, rows, *overrides, **settings).train)

    def expected(self, messages, add_generation_prompt=False, tools=None, **options):
        """The token ids that plain transformers gives a conversation whose image parts carry PIL images."""
        processor = AutoProcessor.from_pretrained(self.model)
        listed = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            if isinstance(message["content"], str)
            else message
            for message in messages
        ]
        inputs = processor.apply_chat_template(
            listed, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=True, processor_kwargs=options
        )
        return list(inputs[0])


def data_url(seed):
    return "data:image/png;base64," + base64.b64encode(vision.png(seed)).decode()


def pixels(images):
    """The pixels of a sequence's images, to compare with `pictures`."""
    return [image.image.open().tobytes() for image in images]


def pictures(*seeds):
    return [vision.picture(seed).tobytes() for seed in seeds]
