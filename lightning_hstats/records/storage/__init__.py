"""The stored form of records, and finding them in event files."""
