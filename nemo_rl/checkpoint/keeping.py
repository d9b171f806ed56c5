from nemo_rl.checkpoint.retention import DivergenceMonitor as Health  # MOVED
from nemo_rl.checkpoint.retention import are_comparable as are_comparable  # MOVED
from nemo_rl.checkpoint.retention import prune as prune  # MOVED
