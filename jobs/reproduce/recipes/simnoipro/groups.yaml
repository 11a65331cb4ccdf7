title: "Figure 4: the number of groups, T, at 5 shots"
paper: simnoipro
dataset: lowshot-imagenet
set: {data.shots: 5}
plot: lines
rows:
  SimNoiPro: {simnoipro.alpha: 1, simnoipro.alpha_order: equal}
columns:
  T = 1: {simnoipro.groups: 1}
  T = 2: {simnoipro.groups: 2}
  T = 3: {simnoipro.groups: 3}
  T = 4: {simnoipro.groups: 4}
  T = 5: {simnoipro.groups: 5}
  T = 6: {simnoipro.groups: 6}
claims:
  - {says: "More groups help, up to 4", order: [[T = 1], [T = 2], [T = 3], [T = 4]]}
