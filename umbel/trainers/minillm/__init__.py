"""MiniLLM, which distills a teacher on the student's own samples."""
