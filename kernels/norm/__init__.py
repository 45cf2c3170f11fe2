"""What all the norms share: the base of their Ops (`op`), the choice of tiles (`launcher`), and their kernels.

Each norm sees its input as a matrix with one mean and one variance a row. A row is a token for LayerNorm and RMSNorm,
a channel for BatchNorm, and one channel of one image for GroupNorm. A program works on a tile at a time. Where there
are too few rows to fill the card, each is cut into chunks of several tiles, and a program takes one chunk.
"""
