"""Checking, normalising, decoding and augmenting images.

When packing:

- `normalise`: turns any image file into an upright RGB JPEG, with `pixels` and `jpeg_syntax`.
- `errors`: why a file cannot be used.

When training or embedding:

- `views`: draws each image's crop, rotation and flip.
- `decoder_spec` and `decoders`: the decoders' interface, and choosing one.
- `decode_dali` and `decode_torchvision`: the two decoders.
- `render` and `warp`: resize and rotate the decoded crops.
"""
