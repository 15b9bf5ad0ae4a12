"""The Beam graph that runs the steps, and its launcher. No other package imports Beam."""
