"""float32 accuracy from three float16 products."""
