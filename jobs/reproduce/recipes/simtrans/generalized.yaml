title: "Table 8: base and novel classes together"
paper: simtrans
dataset: cub
set: {generalized: true}
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  Cls Loss: {method: plain}
  Fusion1: {method: fusion1}
  Fusion2: {method: fusion2}
  SimTrans: {method: simtrans}
published:
  Cls Loss: [76.3, 73.3, 76.9]
  Fusion1: [77.5, 74.8, 78.8]
  Fusion2: [78.1, 75.0, 79.3]
  SimTrans: [80.4, 76.9, 81.7]
claims:
  - says: Fusion beats Cls Loss
    order: [[Cls Loss], [Fusion1, Fusion2]]
  - says: Fusion2 beats Fusion1
    order: [[Fusion1], [Fusion2]]
  - says: SimTrans beats both
    order: [[Fusion1, Fusion2], [SimTrans]]
