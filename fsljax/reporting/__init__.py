"""Tables over many runs: the papers' ablations, and reports that pool seeds."""
