"""What words say about the images: the names of their classes, and their captions.

- `text_model.py`: choosing and finding the image-text model.
- `sampling.py`: its features, which for a large set are inferred from a sample.
- `names.py`: each image's fit to its class's name.
- `captions.py`: gathering the sources' captions.
"""
