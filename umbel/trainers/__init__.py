"""The trainers and their configs. The packages that they are built from never import them."""
