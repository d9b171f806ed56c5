from nemo_rl.config.limits import MAX_DEPTH as MAX_DEPTH  # MOVED
from nemo_rl.config.limits import check_aliases as check_aliases  # MOVED
from nemo_rl.config.limits import check_interpolations as check_interpolations  # MOVED
