# Train only the rows of new tokens in the tied embedding of a `GPT2LMHeadModel`, after `resize_token_embeddings`.
# The old rows stay bit-identical, also under weight decay. For learning new words in a frozen model, see
# Gal et al., "An Image is Worth One Word: Personalizing Text-to-Image Generation using Textual Inversion", 2022,
# arXiv:2208.01618.
vars:
  old_vocabulary: 50257

rules:
  hold_old_rows:
    kind: freeze
    parameter: "**.wte.weight"
    slice:
      dim: 0
      start: 0
      stop: ${vars.old_vocabulary}
  hold_the_rest:
    kind: freeze
    parameter: "**"
    exclude: "**.wte"  # Also leaves out `lm_head.weight`, which is the same parameter.
