"""The split module: `parallelize`, the calls of a split model, and the guards around them."""
