"""What each YOLOv5 release and each deployment toolchain expects, and adapting a model to that."""
