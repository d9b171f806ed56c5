from nemo_rl.chat.rendering import PrefixCache as PrefixCache  # MOVED
