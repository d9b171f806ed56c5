"""Write a row for each game, with the seed from which the server draws its number: `python write_games.py [FOLDER]`.

SmolLM2 was not trained to call tools, so the prompt has a game for it to imitate.
"""

import json
import sys
from pathlib import Path
from typing import Any

GAMES = 200

if __name__ == "__main__":
    prompt: list[dict[str, Any]] = [{"role": "user", "content": "Find my number. It is between 1 and 9."}]
    for number, hint in [(5, "higher"), (8, "lower"), (6, "right")]:
        call = {"type": "function", "function": {"name": "guess", "arguments": {"number": number}}}
        prompt += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": hint}]
    prompt += [{"role": "assistant", "content": "Found it."}, {"role": "user", "content": "New game. "}]

    file = Path(sys.argv[1] if len(sys.argv) > 1 else "results/openenv_task") / "games.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps({"prompt": prompt, "seed": seed}) + "\n" for seed in range(GAMES)))
    print(f"Wrote {file}.")
