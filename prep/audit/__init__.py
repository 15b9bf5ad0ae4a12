"""What is odd about a case, beside its cohort or the plan."""
