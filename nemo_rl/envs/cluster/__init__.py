"""Episodes across a Ray cluster, for `env.on_other_nodes`.

Each node has an *episode host* (`host.py`), which does for its episodes what the driver otherwise does: it starts their
processes, serves agents, renders the chat template, tokenises and parses. The driver gives each episode to a host and
passes its turns to the sampler (`scheduler.py`), over one link for each host (`link.py`, `messages.py`).
"""
