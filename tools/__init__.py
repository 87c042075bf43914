"""The scripts that generate docs/api.md and docs/options.md. `make docs` runs them."""
