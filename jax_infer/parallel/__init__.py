"""Running a model on a mesh of devices."""
