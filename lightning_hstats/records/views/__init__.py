"""The figures of each kind of record, as data. The tab, the report, the Images tab and notebooks all draw these."""
