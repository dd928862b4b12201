"""What each YOLOv5 release and each toolchain expects, and making a model into that."""
