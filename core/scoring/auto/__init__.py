"""`auto`: each web image is right, flipped from another class, or of no class at all.

`fit.judge` alternates between the geometry of the classes (`components`, `boundaries`), a model of
how labels go wrong (`noise`), and the errors that labels cannot show (`hidden`).
"""
