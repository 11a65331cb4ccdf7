title: "Table 2: the ablation on CUB"
paper: simtrans
dataset: cub
rows:
  Cls: {method: plain}
  Weight: {simnet.adversarial: false, simtrans.graph: false}
  Reg: {simnet.adversarial: false, simtrans.weights: false}
  Weight + Reg: {simnet.adversarial: false}
  Ad + Weight: {simtrans.graph: false}
  Ad + Reg: {simtrans.weights: false}
  Ad + Weight + Reg: {}
published:
  Cls: [85.4]
  Weight: [90.3]
  Reg: [89.5]
  Weight + Reg: [91.2]
  Ad + Weight: [90.7]
  Ad + Reg: [90.1]
  Ad + Weight + Reg: [91.7]
claims:
  - {says: Weights help, order: [[Cls], [Weight]]}
  - {says: The regulariser helps, order: [[Cls], [Reg]]}
  - {says: Both beat either, order: [[Weight, Reg], [Weight + Reg]]}
  - {says: The adversarial loss helps the weights, order: [[Weight], [Ad + Weight]]}
  - {says: The adversarial loss helps the regulariser, order: [[Reg], [Ad + Reg]]}
  - says: The full method is best
    order: [[Weight + Reg, Ad + Weight, Ad + Reg], [Ad + Weight + Reg]]
