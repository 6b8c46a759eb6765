"""The one type that holds quantized weights of every format, and its products from plain operators."""
