"""Files, memory, warnings, and the other processes of a job."""
