"""Maps, kernel maps, convolution, norms, pooling and groups. Tensors and tables go in and out: it knows no API."""
