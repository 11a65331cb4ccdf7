title: "Appendix Figure 1: classes in SimNet's batch, C_m"
paper: simtrans
dataset: cub
note: The paper's curves have no figures in its text, so only its chosen value has published ones.
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  C_m = 2: {simnet.classes_per_batch: 2}
  C_m = 5: {simnet.classes_per_batch: 5}
  C_m = 10: {simnet.classes_per_batch: 10}
  C_m = 20: {simnet.classes_per_batch: 20}
  C_m = 50: {simnet.classes_per_batch: 50}
published:
  C_m = 10: [89.8, 91.7, 92.8]
