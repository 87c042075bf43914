"""From prompts to rewarded groups, for the trainers that sample."""
