"""What `auto` knows besides the labels. Each kind is one file, and can be left out.

- `base`: the `Evidence` interface.
- `base_classes`: clean images of other classes.
- `probe`: a logistic probe that refines the class means.
- `other_meanings`: a class name that also means something else.
- `look_alikes`: outliers that resemble their class.
- `closeness` and `gates`: helpers of the last two.
"""
