# Fine-tunes the real DistilGPT2 on the Python language reference. Needs `transformers`, and downloads 350 MB.
vars:
  demo: language
  pretrained: distilbert/distilgpt2
  seed: 0
  steps: 30
  batch_size: 2
  learning_rate: 0.0001

rules:
  # From layerwise_decay.yaml.
  slow_block_4: {kind: scale_update, parameter: "**.h.4", factor: 0.8}
  slow_block_3: {kind: scale_update, parameter: "**.h.3", factor: 0.64}
  slow_block_2: {kind: scale_update, parameter: "**.h.2", factor: 0.512}
  slow_block_1: {kind: scale_update, parameter: "**.h.1", factor: 0.4096}
  slow_block_0: {kind: scale_update, parameter: "**.h.0", factor: 0.32768}
  slow_embeddings: {kind: scale_update, parameter: ["**.wte", "**.wpe"], factor: 0.262144}

  # From gradual_unfreezing.yaml.
  thaw_block_4: {kind: freeze, parameter: "**.h.4", until_step: 10%}
  thaw_block_3: {kind: freeze, parameter: "**.h.3", until_step: 20%}
  thaw_block_2: {kind: freeze, parameter: "**.h.2", until_step: 30%}
  thaw_block_1: {kind: freeze, parameter: "**.h.1", until_step: 40%}
  thaw_block_0: {kind: freeze, parameter: "**.h.0", until_step: 50%}
  thaw_embeddings: {kind: freeze, parameter: ["**.wte", "**.wpe"], until_step: 60%}

  save_memory:
    kind: replace_saved
    module: "**.h.*"
    with: int8

log:
  modules: ["**.wte", "**.h.*"]
  updates: "**.mlp.c_fc.weight"
