"""What `auto` knows besides the labels. Each kind is one file, and can be left out.

- `base`: the `Evidence` interface.
- `base_classes`: clean images of other classes.
- `probe`: a logistic probe that refines the class means.
- `anchors`: heavy flips from one class to another.
- `other_meanings`: a class name that also means something else.
- `look_alikes`: outliers that resemble their class.
- `membership`: outliers that no class claims, found by an image-text model.
- `rivals`: which other class a wrong image shows, by the names.
- `captions`: words that go with wrong images.

`closeness` and `gates` help `other_meanings` and `look_alikes`. `names` and `typicality` make the
views that `membership` weighs, and `mixture` is its model.
"""
