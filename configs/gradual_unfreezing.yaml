# Gradual unfreezing for a GPT-2 of six blocks: the top one trains first, and the others join from the top down.
# Howard and Ruder, "Universal Language Model Fine-tuning for Text Classification", 2018, arXiv:1801.06146.
# They thaw one layer an epoch; here one thaws after each tenth of the run.
# On a deeper model the patterns still match, and blocks 5 and up get no rule.
rules:
  thaw_block_4: {kind: freeze, parameter: "**.h.4", until_step: 10%}
  thaw_block_3: {kind: freeze, parameter: "**.h.3", until_step: 20%}
  thaw_block_2: {kind: freeze, parameter: "**.h.2", until_step: 30%}
  thaw_block_1: {kind: freeze, parameter: "**.h.1", until_step: 40%}
  thaw_block_0: {kind: freeze, parameter: "**.h.0", until_step: 50%}
  thaw_embeddings: {kind: freeze, parameter: ["**.wte", "**.wpe"], until_step: 60%}
