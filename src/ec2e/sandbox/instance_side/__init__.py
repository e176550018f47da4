"""An attempt's files on the instance."""
