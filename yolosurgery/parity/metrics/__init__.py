"""What is measured between two models. These modules compute figures, and never decide a verdict."""
