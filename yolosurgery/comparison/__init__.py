"""What `verify` does: two models over many images, with detections, mAP and a diagnosis."""
