# The four settings that Chen et al. search. They give no ranges, so these lie around their choices.
method: simtrans
simtrans:
  alpha: 0.01..10 log
simnet:
  beta: 0.01..1 log
  classes_per_batch: [2, 5, 10, 20]
  batch_size: [50, 100, 200]
