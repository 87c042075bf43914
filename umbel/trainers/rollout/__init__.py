"""The parts shared by the trainers that sample and reward completions."""
