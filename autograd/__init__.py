"""Level 2: one `torch.autograd.Function` an operator. `tilewise.nn.functional` holds their public names."""
