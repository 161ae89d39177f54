# Gradient reversal: the features learn to fool a domain classifier, more so as training goes on.
# Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation", 2015, arXiv:1409.7495.
# `dann` is their schedule: 2 / (1 + exp(-10 p)) - 1, where p goes from 0 to 1 over the run.
rules:
  reverse_domain:
    kind: scale
    input: "**.domain_head"  # Your domain classifier. Its own weights get their usual gradient.
    factor: {from: 0, to: -1, over: 100%, shape: dann}
