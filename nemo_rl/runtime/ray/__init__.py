"""The Ray runtime: each worker lives in an actor, on a cluster or on a Ray that is started for the run."""
