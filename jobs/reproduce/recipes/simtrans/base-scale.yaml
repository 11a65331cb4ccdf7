title: "Table 5: small base sets"
paper: simtrans
dataset: cub
rows:
  SimNet: {metric: pairs.novel.similar.f1}
  Classifier: {metric: top1}
columns:
  50 × 5: {data.base_classes: 50, data.base_images: 5}
  75 × 5: {data.base_classes: 75, data.base_images: 5}
  50 × 10: {data.base_classes: 50, data.base_images: 10}
  150 × 30: {}
note: SimNet's row is the F1 of similar pairs. The last column has the whole base set.
published:
  SimNet: [73.2, 79.1, 80.6, 88.0]
  Classifier: [89.3, 89.9, 90.4, 91.7]
claims:
  - {says: More base images help, order: [[50 × 5], [75 × 5, 50 × 10], [150 × 30]]}
