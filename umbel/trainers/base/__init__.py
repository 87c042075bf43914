"""What every trainer needs. It knows nothing of sampling or rewards."""
