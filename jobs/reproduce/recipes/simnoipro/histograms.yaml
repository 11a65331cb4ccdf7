title: "Figures 5 and 6: histograms of relevance, at 5 shots"
paper: simnoipro
dataset: lowshot-imagenet
trials: 1
figure: histograms
ours: [simnoipro]
set: {data.shots: 5}
columns:
  Places365: {dataset: places365}
  ImageNet: {dataset: lowshot-imagenet}
rows:
  GCN: {method: gcn}
  SimNoiPro: {method: simnoipro}
