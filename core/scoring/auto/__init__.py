"""`auto`: each web image is right, flipped from another class, or of no class at all.

The model. An image with features x has a hidden origin z, which is a class or the background, and
its given label y depends on z alone:

    P(z | x) ∝ π_z exp(s cos(Wx, μ_z))                      components.py
    P(y | z) = 1 - ρ_z if y = z, and otherwise ρ_z D_zy       noise.py
    P(z | x, y) ∝ P(z | x) P(y | z)                           the posterior

W whitens the variance within classes, μ are unit means, π are shares of the rows, s is the
sharpness, ρ are flip rates and D says where flips go. The background is a set of clusters, whose
rows get any label. An image's score is P(z = y | x, y).

`model.fit_auto` alternates between the means, the noise and the posterior, as EM does. Each kind of
`Evidence` in `evidence/` adds to one of those steps. `decisions.decide` turns the last posterior
into issues and training weights. docs/concepts/auto.md has the full account.

`parts` cuts a large set, so that the model is fitted on a sample and applied to the rest.
`diagnoses` finds doubtful shots, junk folders, twin classes and bursts.
`rows` defines the inputs, and `constants` holds the tuning constants.

Shapes use N or n for rows, C for classes, D for the feature width and P for that width after PCA, M
for components, and T and B for the classes and clusters that a row keeps as candidates. A "shot" is
a clean image of a class, and a class's "pool" is its web images.
"""
