"""Training loops, written against the policy and generator interfaces."""
