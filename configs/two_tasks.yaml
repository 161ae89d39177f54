# Two tasks on the digits share a trunk. One loss is far larger, so the trunk serves that task alone.
vars:
  demo: two_tasks
  seed: 0
  steps: 1000
  batch_size: 64
  learning_rate: 0.003

rules:
  # Each head gets an equal say. `with: sum` only measures the conflict; `with: upgrad` needs the extra `multitask`.
  share_trunk:
    kind: combine
    output: trunk
    heads: [classify, redraw]
    with: balance

log:
  modules: [trunk, classify, redraw]
  activations: trunk
  updates: "**.weight"
  histograms: trunk.2.weight
  peaks: true
