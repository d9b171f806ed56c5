from nemo_rl.base.interpreter import heavy_imports as heavy_imports  # MOVED
from nemo_rl.compat.hidden_imports import hide as hide  # MOVED
from nemo_rl.compat.hidden_imports import hide_unneeded as hide_unneeded  # MOVED
from nemo_rl.compat.hidden_imports import reveal as reveal  # MOVED
