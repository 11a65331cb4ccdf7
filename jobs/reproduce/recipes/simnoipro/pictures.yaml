title: "Figures 7 and 8: pictures from each group, at 5 shots"
paper: simnoipro
dataset: lowshot-imagenet
trials: 1
figure: groups
show: [wind farm, n02088094, afghan hound]
ours: [simnoipro]
set: {data.shots: 5}
columns:
  Places365: {dataset: places365}
  ImageNet: {dataset: lowshot-imagenet}
rows:
  SimNoiPro: {method: simnoipro}
