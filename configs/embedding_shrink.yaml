# Embedding gradient shrink, against spikes in the loss. The name is that of `GlmModel` and `LlamaModel`.
# Zeng et al., "GLM-130B: An Open Bilingual Pre-trained Model", 2022, arXiv:2210.02414. The factor is their alpha.
rules:
  shrink_embedding:
    kind: scale
    output: "**.embed_tokens"  # Only the lookup: what a tied output layer adds to the same weight stays whole.
    factor: 0.1
