"""`Learner`: the policy, the reference and the teachers, with their forward and backward passes."""
