"""Level 2: one `torch.autograd.Function` and one way into `torch.library` for every Op, and lazy zeros and ones."""
