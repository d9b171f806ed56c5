from nemo_rl.base.worker_process import reserve_port as hold  # MOVED
from nemo_rl.base.worker_process import take_reserved_port as take  # MOVED
