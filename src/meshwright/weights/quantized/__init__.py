"""Reading slices of quantized weights: one reader for each format, and quantizing while loading."""
