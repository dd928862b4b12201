"""Decoding a runner's named output arrays into predictions that can be compared.

tensor_layouts   where the numbers are, judged from the shapes
layouts          what they hold, judged from their range, and how to decode them
prediction       the common form that they are decoded to
pairing          the layouts of two runners, chosen together
overlap          the classes and anchors that two models have in common
reduced_outputs  outputs that cannot be compared, such as those after NMS
layout_guess     the layout of one graph alone, for `inspect`
"""
