title: "Figure 5 (a, c): the number of base classes"
paper: simtrans
dataset: cub
note: SimNet's row is the F1 of similar pairs. The last column has the whole base set.
plot: lines
rows:
  SimNet: {metric: pairs.novel.similar.f1}
  Classifier: {metric: top1}
columns:
  "10": {data.base_classes: 10}
  "25": {data.base_classes: 25}
  "50": {data.base_classes: 50}
  "75": {data.base_classes: 75}
  "100": {data.base_classes: 100}
  "125": {data.base_classes: 125}
  "150": {}
published:
  SimNet: [~, ~, ~, ~, ~, ~, 88.0]
  Classifier: [~, ~, ~, ~, ~, ~, 91.7]
