from nemo_rl.generation.protocol import PartialCompletion as PartialCompletion  # MOVED
from nemo_rl.generation.protocol import Stops as Stops  # MOVED
