"""Where the results of `map_blocks` go."""
