from nemo_rl.packing.plan import KEYS_PER_TOKEN as KEYS_PER_TOKEN  # MOVED
from nemo_rl.packing.plan import Dynamic as Dynamic  # MOVED
from nemo_rl.packing.plan import Fixed as Fixed  # MOVED
from nemo_rl.packing.plan import Mode as Mode  # MOVED
from nemo_rl.packing.plan import Packed as Packed  # MOVED
from nemo_rl.packing.plan import round_up as round_up  # MOVED
