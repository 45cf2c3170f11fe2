"""One graph: a model's calls as a `torch.fx` graph, in which rules put our kernels and join neighbours.

    a container's children (stock) --+                       +--> replay                     convert(model)
                                     +--> spelling, rules ---+
    other code (capture, by Dynamo) -+                       +--> Inductor (backend)         torch.compile(model)

`nodes` reads a graph, and `steps` are the calls that the rules put into it. `conversion` and `explanation` are what
users call; the second counts a step (`counting`) on a copy without data (`hollow`).
"""
