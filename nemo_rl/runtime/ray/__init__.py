"""Ray: the cluster, actor groups and the transport of weights."""
