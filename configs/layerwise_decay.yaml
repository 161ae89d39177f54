# Layer-wise learning-rate decay for a GPT-2 of six blocks: each layer moves 0.8 times as far as the one above it.
# Howard and Ruder, "Universal Language Model Fine-tuning for Text Classification", 2018, arXiv:1801.06146.
# They call it discriminative fine-tuning, and divide by 2.6 for each layer. The milder 0.8 is this recipe's own.
# On a deeper model the patterns still match, and blocks 5 and up get no rule.
rules:
  slow_block_4: {kind: scale_update, parameter: "**.h.4", factor: 0.8}
  slow_block_3: {kind: scale_update, parameter: "**.h.3", factor: 0.64}
  slow_block_2: {kind: scale_update, parameter: "**.h.2", factor: 0.512}
  slow_block_1: {kind: scale_update, parameter: "**.h.1", factor: 0.4096}
  slow_block_0: {kind: scale_update, parameter: "**.h.0", factor: 0.32768}
  slow_embeddings: {kind: scale_update, parameter: ["**.wte", "**.wpe"], factor: 0.262144}
