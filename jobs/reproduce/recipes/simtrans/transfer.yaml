title: "Table 3: SimNet on base and novel classes"
paper: simtrans
dataset: cub
ours: []
set: {method: simnet}
rows:
  B-150: {metric: pairs.base}
  B-50: {metric: pairs.base, data.test_base_classes: 50}
  N-50: {metric: pairs.novel}
  Rand: {metric: pairs.novel, method: guess}
  N-50, our defaults: {metric: pairs.novel, ours: true}
columns:
  Similar PR: {metric: similar.precision}
  Similar RR: {metric: similar.recall}
  Similar F1: {metric: similar.f1}
  Dissimilar PR: {metric: dissimilar.precision}
  Dissimilar RR: {metric: dissimilar.recall}
  Dissimilar F1: {metric: dissimilar.f1}
published:
  B-150: [84.4, 87.7, 86.0, 98.6, 98.2, 98.4]
  B-50: [89.0, 88.2, 88.6, 98.7, 99.0, 98.8]
  N-50: [88.4, 87.6, 88.0, 98.6, 98.7, 98.7]
  Rand: [10.0, 50.0, 16.7, 90.0, 50.0, 64.3]
claims:
  - says: Similarity transfers to the novel classes
    order: [[Rand], [N-50]]
    within: [Similar F1, Dissimilar F1]
