"""Generated records and a browser to view them in, which the tests use too."""
