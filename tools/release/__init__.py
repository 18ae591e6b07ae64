"""Check that a release installs and runs outside the checkout: `make release-check`."""
