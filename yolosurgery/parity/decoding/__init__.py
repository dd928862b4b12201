"""Decoding a runner's named output arrays into predictions that can be compared.

tensor_layouts   where the numbers are, judged from the shapes
layouts          what they hold, judged from their range, and how to decode them
prediction       the common form that they are decoded to
pairing          the layouts of two runners, chosen together
overlap          the classes and anchors that two models have in common
labelled_boxes   outputs with a class index for each box: the best class of every candidate, or detections after NMS
reduced_outputs  outputs that cannot be compared, such as a top-k of the candidates
layout_guess     the layout of one graph alone, for `inspect`
single_model     the layout of one model that is run for its predictions
"""
