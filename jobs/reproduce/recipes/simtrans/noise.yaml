title: "Appendix Table 2: flipped labels on CIFAR-100"
paper: simtrans
dataset: cifar100
plot: lines
rows:
  Cls Loss: {method: plain}
  Fusion1: {method: fusion1}
  Fusion2: {method: fusion2}
  SimTrans: {method: simtrans}
columns:
  10%: {data.flips: 0.1}
  20%: {data.flips: 0.2}
  30%: {data.flips: 0.3}
  40%: {data.flips: 0.4}
published:
  Cls Loss: [77.1, 74.7, 71.1, 66.0]
  Fusion1: [78.0, 76.0, 73.8, 69.4]
  Fusion2: [78.2, 76.4, 74.3, 70.2]
  SimTrans: [79.4, 78.3, 76.4, 73.6]
claims:
  - says: Fusion beats Cls Loss
    order: [[Cls Loss], [Fusion1, Fusion2]]
  - says: Fusion2 beats Fusion1
    order: [[Fusion1], [Fusion2]]
  - says: SimTrans beats both
    order: [[Fusion1, Fusion2], [SimTrans]]
  - says: More flips hurt
    order: [[40%], [30%], [20%], [10%]]
