title: "Table 7: every baseline"
paper: simtrans
dataset: cub
columns:
  Car: {dataset: cars}
  CUB: {dataset: cub}
  FGVC: {dataset: aircraft}
rows:
  Cls Loss: {method: plain}
  SelfLearning: {method: selflearning}
  MetaCleaner: {method: metacleaner}
  CurriculumNet: {method: curriculumnet}
  SOMNet: {method: somnet}
  DivideMix: {method: dividemix}
  LearnToLearn: {method: learntolearn}
  NLNL: {method: nlnl}
  JoCoR: {method: jocor}
  MetaBaseline: {method: metabaseline}
  MAML: {method: maml}
  SNAIL: {method: snail}
  Distillation: {method: distillation}
  Finetune: {method: finetune}
  Fusion1: {method: fusion1}
  Fusion2: {method: fusion2}
  SimTrans: {method: simtrans}
published:
  Cls Loss: [83.1, 85.4, 86.6]
  SelfLearning: [85.1, 87.3, 88.1]
  MetaCleaner: [84.9, 87.1, 88.3]
  CurriculumNet: [85.2, 86.8, 87.9]
  SOMNet: [86.0, 87.9, 88.6]
  DivideMix: [86.2, 88.0, 89.1]
  LearnToLearn: [85.3, 87.6, 88.4]
  NLNL: [85.4, 87.9, 88.2]
  JoCoR: [85.9, 87.9, 88.3]
  MetaBaseline: [85.8, 87.1, 88.7]
  MAML: [84.6, 86.8, 87.9]
  SNAIL: [84.1, 86.3, 87.2]
  Distillation: [83.7, 85.9, 87.3]
  Finetune: [84.2, 86.5, 87.6]
  Fusion1: [86.8, 88.3, 89.7]
  Fusion2: [86.9, 88.5, 90.0]
  SimTrans: [89.8, 91.7, 92.8]
claims:
  - says: Webly supervised methods beat Cls Loss
    order:
      - [Cls Loss]
      - [SelfLearning, MetaCleaner, CurriculumNet, SOMNet, DivideMix, LearnToLearn, NLNL, JoCoR]
  - says: Transfer methods beat Cls Loss
    order: [[Cls Loss], [MetaBaseline, MAML, SNAIL, Distillation, Finetune]]
  - says: Fusion beats its parts
    order: [[SOMNet, DivideMix, MetaBaseline], [Fusion1, Fusion2]]
  - says: SimTrans beats every baseline
    order:
      - [Cls Loss, SelfLearning, MetaCleaner, CurriculumNet, SOMNet, DivideMix, LearnToLearn, NLNL,
         JoCoR, MetaBaseline, MAML, SNAIL, Distillation, Finetune, Fusion1, Fusion2]
      - [SimTrans]
