title: "Table 1: the splits"
paper: simtrans
dataset: cub
trials: 1
ours: []
set: {method: count}
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  Base classes: {metric: base.classes}
  Base training images a class: {metric: base.train}
  Base test images a class: {metric: base.test}
  Novel classes: {metric: novel.classes}
  Novel training images a class: {metric: novel.train}
  Novel test images a class: {metric: novel.test}
published:
  Base classes: [323, 150, 75]
  Base training images a class: [37, 30, 67]
  Base test images a class: [34, 30, 33]
  Novel classes: [108, 50, 25]
  Novel training images a class: [510, 1000, 1000]
  Novel test images a class: [36, 30, 33]
