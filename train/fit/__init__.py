"""Step 2: settles a run's choices, then trains, saves and resumes."""
