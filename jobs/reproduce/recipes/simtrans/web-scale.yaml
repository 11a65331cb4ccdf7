title: "Table 6: web images a class"
paper: simtrans
dataset: cub
plot: lines
rows:
  Cls Loss: {method: plain}
  Fusion1: {method: fusion1}
  Fusion2: {method: fusion2}
  SimTrans: {method: simtrans}
columns:
  "200": {data.web_images: 200}
  "400": {data.web_images: 400}
  "600": {data.web_images: 600}
  "800": {data.web_images: 800}
  "1000": {data.web_images: 1000}
published:
  Cls Loss: [78.5, 82.7, 84.3, 85.2, 85.4]
  Fusion1: [80.7, 84.9, 87.1, 88.2, 88.3]
  Fusion2: [81.0, 85.1, 87.2, 88.3, 88.5]
  SimTrans: [84.3, 89.5, 91.0, 91.6, 91.7]
claims:
  - says: Fusion beats Cls Loss
    order: [[Cls Loss], [Fusion1, Fusion2]]
  - says: Fusion2 beats Fusion1
    order: [[Fusion1], [Fusion2]]
  - says: SimTrans beats both
    order: [[Fusion1, Fusion2], [SimTrans]]
  - says: More web images help
    order: [["200"], ["400"], ["600"], ["800"], ["1000"]]
