title: "Appendix Table 3: backbones"
paper: simtrans
dataset: cub
rows:
  Cls Loss: {method: plain}
  Fusion1: {method: fusion1}
  Fusion2: {method: fusion2}
  SimTrans: {method: simtrans}
columns:
  ResNet18: {backbone: resnet18.tv_in1k}
  ResNet34: {backbone: resnet34.tv_in1k}
  ResNet50: {backbone: resnet50.tv_in1k}
  ResNet101: {backbone: resnet101.tv_in1k}
published:
  Cls Loss: [80.7, 83.3, 85.4, 85.9]
  Fusion1: [82.8, 85.9, 88.3, 89.2]
  Fusion2: [83.6, 86.4, 88.5, 89.3]
  SimTrans: [88.3, 90.4, 91.7, 92.1]
claims:
  - says: Fusion beats Cls Loss
    order: [[Cls Loss], [Fusion1, Fusion2]]
  - says: Fusion2 beats Fusion1
    order: [[Fusion1], [Fusion2]]
  - says: SimTrans beats both
    order: [[Fusion1, Fusion2], [SimTrans]]
