from nemo_rl.generation.weight_sync.buckets import BucketStream as BucketStream  # MOVED
from nemo_rl.generation.weight_sync.buckets import StreamSpec as StreamSpec  # MOVED
