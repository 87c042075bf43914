"""What a trainer adds to a checkpoint, and how a run resumes from one."""
