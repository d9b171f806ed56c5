from nemo_rl.packing.segments import Forest as Forest  # MOVED
from nemo_rl.packing.segments import Runs as Runs  # MOVED
