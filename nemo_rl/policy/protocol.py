from nemo_rl.policy.worker import Capabilities as Capabilities  # MOVED
from nemo_rl.policy.worker import PassResult as PassResult  # MOVED
from nemo_rl.policy.worker import PolicyWorker as PolicyWorker  # MOVED
from nemo_rl.policy.worker import ShardWork as ShardWork  # MOVED
from nemo_rl.policy.worker import StepResult as StepResult  # MOVED
from nemo_rl.policy.worker import WeightListing as WeightListing  # MOVED
