"""What knows Lightning's insides. Its private attributes are touched nowhere else."""
