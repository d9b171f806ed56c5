from nemo_rl.compat.simulated_gpu.meter import Counts as Counts  # MOVED
from nemo_rl.compat.simulated_gpu.meter import kernel_traffic as kernel_traffic  # MOVED
