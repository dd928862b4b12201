"""The inputs that models are run on: image files, built-in probe images and labelled data sets."""
