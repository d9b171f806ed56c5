from nemo_rl.data.sources import read_file as read_file  # MOVED
