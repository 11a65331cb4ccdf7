title: "Table 3: the prototype classifier, at 5 shots"
paper: simnoipro
dataset: lowshot-imagenet
note: The paper's prose gives SimNoiPro's leads, of 3.4 on Places365 and 1.6 on ImageNet.
set: {data.shots: 5, train.classifier: prototype}
columns:
  Places365: {dataset: places365}
  ImageNet: {dataset: lowshot-imagenet}
rows:
  GCN: {method: gcn}
  SimNoiPro: {method: simnoipro}
claims:
  - {says: SimNoiPro's prototypes are better, order: [[GCN], [SimNoiPro]]}
