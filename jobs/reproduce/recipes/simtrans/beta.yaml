title: "Appendix Figure 1: the adversarial loss's weight, β"
paper: simtrans
dataset: cub
note: The paper's curves have no figures in its text, so only its chosen value has published ones.
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  β = 0.001: {simnet.beta: 0.001}
  β = 0.01: {simnet.beta: 0.01}
  β = 0.1: {simnet.beta: 0.1}
  β = 1: {simnet.beta: 1}
  β = 10: {simnet.beta: 10}
published:
  β = 0.1: [89.8, 91.7, 92.8]
