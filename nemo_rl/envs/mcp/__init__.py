"""`env.mcp_servers`: the tools of Model Context Protocol servers, with a session for each episode.

`client.py` runs in the episode's process, and is the only module that imports the `mcp` package.
"""
