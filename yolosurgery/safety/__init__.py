"""Guards that every part needs: size limits, checked input and atomic output, and optional imports."""
