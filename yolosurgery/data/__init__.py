"""What models are run on: images, built-in probes and labelled data sets."""
