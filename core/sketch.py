"""The layout of a sketch: a 16 × 16 grey thumbnail, then the colour of each quarter."""

SKETCH_SIDE = 16
SKETCH_BYTES = SKETCH_SIDE**2 + 8
