# Two ways past a vector quantizer's lookup. Enable one.
# The quantized tensor must be the quantizer's first floating output; otherwise add `pick`. Compute the codebook and
# commitment losses inside the quantizer, where they keep their own gradient.
# van den Oord, Vinyals and Kavukcuoglu, "Neural Discrete Representation Learning", 2017, arXiv:1711.00937.
# Fifty et al., "Restructuring Vector Quantization with the Rotation Trick", 2024, arXiv:2410.06424.
rules:
  straight_through:
    kind: transfer
    module: "**.quantizer"
  rotation_trick:
    enabled: false
    kind: transfer
    module: "**.quantizer"
    through: rotation
    # args: {dim: 1}  # Needed above three dimensions: the one that holds the vectors. Otherwise it is the last.
