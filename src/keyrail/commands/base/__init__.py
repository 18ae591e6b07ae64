"""Code shared by all command families: commands, keys, argument encoding and reply parsing."""
