"""`python -m train test`: a model's scores on the cases that were set aside."""
