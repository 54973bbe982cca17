"""One thin file a framework, imported only when it is used. Only `sb3` and `rllib` are public."""
