# Two ways past a vector quantizer's lookup. Enable one. Losses that the quantizer returns keep their own gradient.
# van den Oord, Vinyals and Kavukcuoglu, "Neural Discrete Representation Learning", 2017.
# Fifty et al., "Restructuring Vector Quantization with the Rotation Trick", 2024.
rules:
  straight_through:
    kind: transfer
    module: "**.quantizer"
  rotation_trick:
    enabled: false
    kind: transfer
    module: "**.quantizer"
    through: rotation
    args: {dim: -1}  # The dimension that holds the vectors: 1 for the channels of images.
