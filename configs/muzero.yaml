# Half the gradient at the start of the dynamics function, at each unrolled step.
# Schrittwieser et al., "Mastering Atari, Go, Chess and Shogi by Planning with a Learned Model", 2020.
rules:
  halve_dynamics:
    kind: scale
    input: "**.dynamics"
    pick: 0  # The hidden state, and not the action. If they are joined before the call, add a `slice`.
    factor: 0.5
