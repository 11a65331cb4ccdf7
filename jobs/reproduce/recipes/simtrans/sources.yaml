title: "Table 4: where the similarity is learnt, and its kind"
paper: simtrans
dataset: cub
rows:
  Euclidean: {method: euclidean-source}
  Cosine: {method: cosine-source}
  SimNet: {method: simtrans}
columns:
  Novel: {data.similarity_from: web}
  Novel + Base: {data.similarity_from: both}
  Base: {data.similarity_from: base}
ours: [simtrans]
published:
  Euclidean: [86.2, 87.5, 88.8]
  Cosine: [86.4, 87.6, 89.1]
  SimNet: [87.6, 89.5, 91.7]
claims:
  - {says: SimNet beats fixed metrics, order: [[Euclidean, Cosine], [SimNet]]}
  - {says: Noisy images corrupt the similarity, order: [[Novel], [Novel + Base], [Base]]}
