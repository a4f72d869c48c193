"""One file per diagnostic: what it observes, and the record that it makes."""
