title: "Table 4: groups by k-means or by relevance"
paper: simnoipro
dataset: lowshot-imagenet
plot: lines
columns:
  k = 1: {data.shots: 1}
  k = 2: {data.shots: 2}
  k = 5: {data.shots: 5}
  k = 10: {data.shots: 10}
  k = 20: {data.shots: 20}
rows:
  k-means: {simnoipro.grouping: kmeans}
  Relevance windows: {simnoipro.grouping: windows}
published:
  Relevance windows: [~, ~, 78.83, ~, ~]
claims:
  - {says: Windows beat clusters, order: [[k-means], [Relevance windows]]}
