"""Several linear layers that read one input, as attention's queries, keys and values do, or a gate and its factor."""
