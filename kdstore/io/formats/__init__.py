"""A file for each binary format, with its reader beside its writer."""
