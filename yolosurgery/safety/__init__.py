"""Guards that every package needs: size limits, checked input and atomic output, and optional imports."""
