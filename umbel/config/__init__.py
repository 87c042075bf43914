"""The options that several trainers share. Each trainer's own config lives beside that trainer."""
