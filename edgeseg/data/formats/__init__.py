"""A reader for each label format. `contract` says what a reader returns and how to add one."""
