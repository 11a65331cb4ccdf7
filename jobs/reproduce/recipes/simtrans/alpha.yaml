title: "Appendix Figure 1: the regulariser's weight, α"
paper: simtrans
dataset: cub
note: The paper's curves have no figures in its text, so only its chosen value has published ones.
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  α = 0.001: {simtrans.alpha: 0.001}
  α = 0.01: {simtrans.alpha: 0.01}
  α = 0.1: {simtrans.alpha: 0.1}
  α = 1: {simtrans.alpha: 1}
  α = 10: {simtrans.alpha: 10}
published:
  α = 0.1: [89.8, 91.7, 92.8]
