"""Ways to run the whole of voxshard. Neither `prep` nor `train` imports this package."""
