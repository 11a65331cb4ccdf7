title: "Appendix Figure 1: SimNet's batch size, with the rates in proportion"
paper: simtrans
dataset: cub
note: The paper's curves have no figures in its text, so only its chosen value has published ones.
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  M = 20: {simnet.batch_size: 20, simnet.lr: 0.002, simnet.backbone_lr: 0.002}
  M = 50: {simnet.batch_size: 50, simnet.lr: 0.005, simnet.backbone_lr: 0.005}
  M = 100: {simnet.batch_size: 100, simnet.lr: 0.01, simnet.backbone_lr: 0.01}
  M = 200: {simnet.batch_size: 200, simnet.lr: 0.02, simnet.backbone_lr: 0.02}
published:
  M = 100: [89.8, 91.7, 92.8]
