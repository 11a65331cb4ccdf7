"""The commands beside the main job: `pack`, `yfcc`, `simulate`, `doctor` and `demo`."""
