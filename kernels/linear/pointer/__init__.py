"""The product for any card, strides and alignment."""
