title: "Table 5: minimising the similarity, with the prototype classifier"
paper: simnoipro
dataset: lowshot-imagenet
note: The paper's prose gives the cost of minimising as 52, at 2 shots.
set: {train.classifier: prototype}
plot: lines
columns:
  k = 1: {data.shots: 1}
  k = 2: {data.shots: 2}
  k = 5: {data.shots: 5}
  k = 10: {data.shots: 10}
  k = 20: {data.shots: 20}
rows:
  Minimise: {simnoipro.minimise: true}
  Maximise: {simnoipro.minimise: false}
claims:
  - {says: Maximising is better, order: [[Minimise], [Maximise]]}
