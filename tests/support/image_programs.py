"""Tools, an environment, a simulated user and agents that use images. An episode's process imports this: no torch."""

import base64
import io
import random

import PIL.Image

COLOURS = ("red", "green", "blue", "yellow")


def square(colour, size=(16, 12)):
    return PIL.Image.new("RGB", size, colour)


def png(colour, size=(16, 12)):
    file = io.BytesIO()
    square(colour, size).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image", "image": source}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


SEARCH_RESULT = [{"type": "image", "url": "cat.png", "title": "A cat"}]


def look(how: str, path: str = ""):
    """Returns an image, in one of several ways.

    Args:
        how: The way.
        path: A file.
    """
    return {
        "alone": lambda: square("red"),
        "parts": lambda: [text("a"), image(square("red")), text("b\ufdd3"), image(png("blue"))],
        "url": lambda: [image_url(data_url(png("blue")))],
        "long": lambda: ["x" * 150, square("red"), "y" * 150, square("blue")],
        "text": lambda: path,
        "search": lambda: SEARCH_RESULT,
        "json": lambda: [image("cat.png")],
        "path": lambda: [image(path)],
        "broken": lambda: [image(png("red")[:50])],
        "huge": lambda: PIL.Image.new("1", (9000, 9000)),
        "nested": lambda: {"screenshot": square("red")},
    }[how]()


class Canvas:
    """Shows a colour at first, and another after each call."""

    def reset(self, shade):
        self.calls = 0
        return [text(" "), image(square(shade))]

    def add(self, a: int, b: int):
        """Paints.

        Args:
            a: A number.
            b: Another.
        """
        self.calls += 1
        return [image(square(random.choice(COLOURS))), text(str(a + b))]

    def get_reward(self):
        return self.calls + random.random()


def describes(messages, image):
    """A user who says what it has been given, and shows the row's image upside down."""
    if len(messages) > 2:
        return None
    shown = next(part["image"] for part in messages[0]["content"] if part["type"] == "image")
    return [text(f"{shown.getpixel((0, 0))} {image.size}"), {"type": "image", "image": image.rotate(90, expand=True)}]


def _ask(client, messages):
    reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
    return [*messages, {"role": "assistant", "content": reply.content}]


def _user(*parts):
    return {"role": "user", "content": list(parts)}


def _refusal(client, message):
    import openai

    try:
        _ask(client, [message])
    except openai.APIStatusError as error:
        return f"{error.status_code} {error.body['message']}"
    return "accepted"


def agent(base_url, api_key, row):
    import openai

    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    red, blue = (_user(image_url(data_url(png(colour))), text("?")) for colour in ("red", "blue"))
    match row["case"]:
        case "goes on":
            _ask(client, [*_ask(client, [*_ask(client, [red]), blue]), red])
        case "swaps":
            _, reply = _ask(client, [red])
            _ask(client, [blue, reply, _user(text("now?"))])
        case "large":
            padded = png("red") + bytes(9 * 2**20)
            _ask(client, [_user(image_url(data_url(padded)))])
            assert _refusal(client, _user(text(" " * 9 * 2**20))).startswith("413")
        case "names":
            path = row["file"]
            parts = [image_url(path), image_url(f"file://{path}"), image_url(f"{base_url}/models"), image(path)]
            parts += [{"type": "image", "path": path}, {"type": "input_image", "image_url": path}]
            in_other_places = [{"role": "tool", "content": [image_url(path)]}, {"role": "user", "content": image(path)}]
            for message in [*map(_user, parts), *in_other_places]:
                refusal = _refusal(client, message)
                assert refusal.startswith("400") and "Send a data URL" in refusal, refusal
            others = [_user({"type": "image"}), _user(image_url(data_url(b"junk"))), _user(image_url("data:,"))]
            for message in [*others, {"role": "user", "content": "<image>", "images": [path]}]:
                assert _refusal(client, message).startswith("400"), message
            _ask(client, [red])
        case "json":
            _ask(client, [_user(text("<image>")), {"role": "tool", "content": SEARCH_RESULT}])
        case "text model":
            assert "400 The request, message 1 has an image, but the policy reads only text" in _refusal(client, red)
            _ask(client, [_user(text("?")), {"role": "tool", "content": [image("cat.png")]}])
        case "row":
            assert row["image"].getpixel((0, 0)) == (0, 0, 255)
            _ask(client, [red])
    return 1
