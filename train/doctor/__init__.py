"""`train doctor`: tries the device, and says what to mend."""
