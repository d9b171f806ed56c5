from nemo_rl.data.converter import LengthLimit as LengthLimit  # MOVED
from nemo_rl.data.converter import MAX_EPISODE_TOKENS as MOST_FOR_EPISODES  # MOVED
