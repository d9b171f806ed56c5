"""What a run checks and prints about the games of `env.gym`, once each has been tried out."""

from collections.abc import Mapping

from nemo_rl.base.streams import printable, say, warn
from nemo_rl.chat.images import IMAGE_MARK, IMAGE_TAG
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.envs.gym.scoring import MARGIN
from nemo_rl.envs.program import Description
from nemo_rl.errors import UserError
from nemo_rl.run.rollout_job import RolloutJob


def check_games(job: RolloutJob, model: ModelInfo, programs: Mapping[str, Description]) -> None:
    """Refuse a game that the model cannot see, and say how each is scored. `programs` is by the sets' sections."""
    games = {}
    for settings in job.rollout_settings:
        program = programs.get(settings.dataset.section)
        if program and program.game:
            games[settings.env.gym, program.game, settings.env.invalid_action_reward] = program.game

    for (name, _, stated_reward), rules in games.items():
        if rules.shows_images and model.encoder.image_processor is None:
            raise UserError(
                f"env.gym={name} shows pictures, but the policy reads only text. Choose an image-text model, or set "
                "env.gym_kwargs.render_mode to ansi or null if the game then shows text or numbers."
            )
        if not rules.is_repeatable:
            warn(
                f"env.gym={name} started differently twice from one seed, so the episodes of a group may get different "
                "games. Draw random numbers from self.np_random, after super().reset(seed=seed)."
            )
        for warning in rules.warnings:
            warn(f"env.gym={name} {warning}")
        if not rules.start_varies:
            say(
                f"In {name}, the first observation was the same for every seed tried. Unless hidden state or the rows' "
                "options differ, validation starts from the same case as training, and measures nothing unseen."
            )
        unreadable = f"{rules.lowest_reward - MARGIN:g} or less" if stated_reward is None else f"{stated_reward:g}"
        say(
            f"In {name}, an action that cannot be read scores {unreadable} (env.invalid_action_reward). A game that is "
            f"broken off scores {rules.lowest_reward:g} or less for each turn that it has left, and {-MARGIN:g} once."
        )
        if job.dry_run:
            prompt = rules.opening(rules.first_observation.replace(IMAGE_MARK, IMAGE_TAG), has_prompt=False)
            say(f"The first message of {name}, for a row without a prompt:")
            print(printable(prompt, keep="\n"))
