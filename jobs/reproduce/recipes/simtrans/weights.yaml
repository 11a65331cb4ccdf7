title: "Appendix Figure 2: the heaviest and lightest images of a class"
paper: simtrans
dataset: cub
trials: 1
figure: weights
show: [Evening Grosbeak]
ours: [simtrans]
rows:
  SimTrans: {}
published:
  SimTrans: [91.7]
