title: "Figure 5 (b, d): images a base class"
paper: simtrans
dataset: cub
note: SimNet's row is the F1 of similar pairs. The last column has the whole base set.
plot: lines
rows:
  SimNet: {metric: pairs.novel.similar.f1}
  Classifier: {metric: top1}
columns:
  "2": {data.base_images: 2}
  "5": {data.base_images: 5}
  "10": {data.base_images: 10}
  "15": {data.base_images: 15}
  "20": {data.base_images: 20}
  "25": {data.base_images: 25}
  "30": {}
published:
  SimNet: [~, ~, ~, ~, ~, ~, 88.0]
  Classifier: [~, ~, ~, ~, ~, ~, 91.7]
