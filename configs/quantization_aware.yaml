# Quantisation-aware training: rounding passes its gradient straight through, and the clamp beside it keeps its own.
# Jacob et al., "Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only Inference",
# CVPR 2018, arXiv:1712.05877.
rules:
  round_straight_through:
    kind: transfer
    module: "**"
    type: QuantizedLinear  # Your class that rounds its weights and activations.
    op: round
