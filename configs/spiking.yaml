# A surrogate gradient for spikes: a step going forward, and the slope of a fast sigmoid going back.
# Zenke and Ganguli, "SuperSpike: Supervised Learning in Multilayer Spiking Neural Networks", 2018.
rules:
  surrogate:
    kind: transfer
    module: "**"
    type: Spike  # Your class that takes the potential minus the threshold, and returns 0 or 1.
    through: fast_sigmoid
    args: {slope: 25}
