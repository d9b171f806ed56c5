from nemo_rl.base.worker_process import report_progress as advance  # MOVED
from nemo_rl.base.worker_process import seconds_since_progress as idle_seconds  # MOVED
