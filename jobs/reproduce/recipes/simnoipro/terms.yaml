title: "Table 4: the loss's terms and the order of α, at 5 shots"
paper: simnoipro
dataset: lowshot-imagenet
note: The paper's prose gives the cost of β = 0 as 8.8, and of α = 0 as 2.7.
set: {data.shots: 5}
rows:
  α = 0: {simnoipro.alpha: 0}
  β = 0: {simnoipro.beta: 0}
  Falling α: {simnoipro.alpha_order: falling}
  Equal α: {simnoipro.alpha_order: equal}
  Rising α: {simnoipro.alpha_order: rising}
published:
  Rising α: [78.83]
claims:
  - {says: Both terms help, order: [[α = 0, β = 0], [Rising α]]}
  - {says: Rising α is best, order: [[Falling α, Equal α], [Rising α]]}
