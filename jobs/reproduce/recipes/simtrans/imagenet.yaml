title: "Appendix Table 1: ImageNet with WebVision"
paper: simtrans
dataset: imagenet
set: {backbone: "base:resnet50"}
rows:
  Cls Loss: {method: plain}
  Fusion1: {method: fusion1}
  Fusion2: {method: fusion2}
  SimTrans: {method: simtrans}
published:
  Cls Loss: [74.2]
  Fusion1: [75.1]
  Fusion2: [76.5]
  SimTrans: [78.7]
claims:
  - says: Fusion beats Cls Loss
    order: [[Cls Loss], [Fusion1, Fusion2]]
  - says: Fusion2 beats Fusion1
    order: [[Fusion1], [Fusion2]]
  - says: SimTrans beats both
    order: [[Fusion1, Fusion2], [SimTrans]]
