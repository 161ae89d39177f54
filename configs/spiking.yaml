# A surrogate gradient for spikes: a step going forward, and the slope of a fast sigmoid going back.
# Zenke and Ganguli, "SuperSpike: Supervised Learning in Multilayer Spiking Neural Networks", 2018,
# doi:10.1162/neco_a_01086. Their slope is 1 per millivolt; 25 is the default of snnTorch.
rules:
  surrogate:
    kind: transfer
    module: "**"
    type: Spike  # Your class that takes the potential minus the threshold, and returns 0 or 1.
    through: fast_sigmoid
    args: {slope: 25}
