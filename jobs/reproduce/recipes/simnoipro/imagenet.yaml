title: "Table 2: Low-shot ImageNet with ResNet-10"
paper: simnoipro
dataset: lowshot-imagenet
note: The published figures are those that the paper's prose gives.
plot: lines
columns:
  k = 1: {data.shots: 1}
  k = 2: {data.shots: 2}
  k = 5: {data.shots: 5}
  k = 10: {data.shots: 10}
  k = 20: {data.shots: 20}
rows:
  Class prototype: {method: clean-prototype}
  ProtoNets: {method: protonets}
  β-weighting: {method: beta-weighting}
  Label propagation: {method: label-propagation}
  MLP: {method: mlp}
  Similarity: {method: similarity}
  GJS: {method: gjs}
  NCR: {method: ncr}
  GCN: {method: gcn}
  SimNoiPro: {method: simnoipro}
claims:
  - says: Web images help when shots are few
    order: [[Class prototype], [β-weighting, Similarity, GCN, SimNoiPro]]
    within: [k = 1, k = 2]
  - says: Relevance beats equal weights
    order: [[β-weighting], [Label propagation, MLP, GCN]]
    within: [k = 1, k = 2, k = 5]
  - says: SimNoiPro beats the GCN
    order: [[GCN], [SimNoiPro]]
    within: [k = 2, k = 5, k = 10]
  - says: SimNoiPro beats the other baselines
    order:
      - [Class prototype, ProtoNets, β-weighting, Label propagation, MLP, Similarity, GJS, NCR]
      - [SimNoiPro]
    within: [k = 2, k = 5, k = 10]
published:
  GCN: [~, ~, 76.07, 78.78, ~]
  SimNoiPro: [~, ~, 78.83, ~, ~]
