"""Lower a schedule to one program for each rank, and check that the programs cannot deadlock."""
